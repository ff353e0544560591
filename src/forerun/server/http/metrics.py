"""/metrics: Prometheus, under vLLM's names, so that its dashboards work."""

from collections.abc import Iterator
from weakref import WeakKeyDictionary

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from forerun.engine.engine import Engine
from forerun.engine.observers import StepObserver
from forerun.engine.request import Request
from forerun.engine.stats import emitted_tokens, system_efficiency

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5, 7.5)]
_COUNTS = [step * 10**power for power in range(6) for step in (1, 2, 5)]

# A name that ends in "seconds" is a time; the others are counts.
_HISTOGRAMS = {
    "time_to_first_token_seconds": "From arrival to the first token",
    "inter_token_latency_seconds": "Between the steps that gave a request tokens",
    "request_time_per_output_token_seconds": "A request's mean for each token after its first",
    "e2e_request_latency_seconds": "From arrival to the end",
    "request_queue_time_seconds": "From arrival to the first step",
    "request_inference_time_seconds": "From the first step to the end",
    "request_prefill_time_seconds": "From the first step to the first token",
    "request_decode_time_seconds": "From the first token to the end",
    "request_prompt_tokens": "Tokens a prompt",
    "request_generation_tokens": "Tokens generated a request",
    "request_max_num_generation_tokens": "Tokens in a request's longest choice",
    "request_params_n": "The n of each request",
    "request_params_max_tokens": "The most tokens that each request could generate",
    "iteration_tokens_total": "Prompt and generated tokens counted in each step",
}


class Metrics(StepObserver):
    """One engine's Prometheus collector.

    Counters and gauges are read from the engine at each scrape. Histograms are fed by its loop.
    Neither waits for the other.
    """

    def __init__(self, engine: Engine, model_name: str) -> None:
        self._engine = engine
        self._labels = {"model_name": model_name, "engine": "0"}
        self._registry = CollectorRegistry()
        self._histograms = {
            name: Histogram(
                f"vllm:{name}",
                help,
                list(self._labels),
                buckets=_SECONDS if name.endswith("seconds") else _COUNTS,
                registry=self._registry,
            ).labels(**self._labels)
            for name, help in _HISTOGRAMS.items()
        }
        endings = Counter(
            "vllm:request_success",
            "Choices that have ended",
            [*self._labels, "finished_reason"],
            registry=self._registry,
        )
        self._endings = {
            reason: endings.labels(**self._labels, finished_reason=reason)
            for reason in ("stop", "length", "abort", "error")
        }
        self._last_token_times: WeakKeyDictionary[Request, float] = WeakKeyDictionary()
        self._tokens_seen = 0
        self._registry.register(self)

    def scrape(self) -> bytes:
        return generate_latest(self._registry)

    def on_requests(self, requests: list[Request]) -> None:
        tokens = self._engine.tokens_computed
        if tokens > self._tokens_seen:
            self._histograms["iteration_tokens_total"].observe(tokens - self._tokens_seen)
            self._tokens_seen = tokens
        for request in requests:
            now, before = request.metrics.last_token_time, self._last_token_times.get(request)
            if now and now != before:
                name = "inter_token_latency_seconds" if before else "time_to_first_token_seconds"
                self._histograms[name].observe(now - (before or request.metrics.arrival_time))
                self._last_token_times[request] = now
            if request.finished:
                self._observe_end(request)

    def _observe_end(self, request: Request) -> None:
        for choice in request.choices:
            self._endings[choice.finish_reason or "error"].inc()
        moments = request.metrics
        end, start = moments.finished_time, moments.first_scheduled_time
        if not end or not start:  # it was aborted, or it failed
            return
        first = moments.first_token_time or end
        lengths = [choice.sequence.generated for choice in request.choices]
        sequence = request.choices[0].sequence
        values = {
            "e2e_request_latency_seconds": end - moments.arrival_time,
            "request_queue_time_seconds": start - moments.arrival_time,
            "request_inference_time_seconds": end - start,
            "request_prefill_time_seconds": first - start,
            "request_decode_time_seconds": end - first,
            "request_prompt_tokens": sequence.prompt_length,
            "request_generation_tokens": sum(lengths),
            "request_max_num_generation_tokens": max(lengths),
            "request_params_n": request.params.n,
            "request_params_max_tokens": sequence.max_length - sequence.prompt_length,
        }
        if max(lengths) > 1:
            values["request_time_per_output_token_seconds"] = (end - first) / (max(lengths) - 1)
        for name, value in values.items():
            self._histograms[name].observe(value)

    def collect(self) -> Iterator[Metric]:
        yield from self._load()
        yield from self._speculation()

    def _load(self) -> Iterator[Metric]:
        stats, caches = self._engine.stats(), self._engine.config.enable_prefix_caching
        waiting, usage = stats.waiting, stats.kv_usage
        yield self._gauge("num_requests_running", "Sequences running", stats.running)
        yield self._gauge("num_requests_waiting", "Sequences waiting", waiting)
        yield self._gauge("num_requests_waiting_by_reason", "The same", waiting, reason="capacity")
        yield self._gauge("kv_cache_usage_perc", "KV blocks held, from 0 to 1", usage)
        yield self._gauge("gpu_cache_usage_perc", "The same, under its older name", usage)
        yield self._gauge(
            "cache_config_info",
            "The KV cache's settings",
            1,
            block_size=str(stats.block_size),
            num_gpu_blocks=str(stats.kv_blocks),
            enable_prefix_caching=str(caches),
        )
        prompt, cached = stats.tokens.prompt, stats.tokens.cached_prompt
        yield self._counter("prompt_tokens", "Tokens of prompts", prompt)
        yield self._counter("prompt_tokens_cached", "Those found in the prefix cache", cached)
        yield self._counter("prefix_cache_queries", "Tokens looked up", prompt if caches else 0)
        yield self._counter("prefix_cache_hits", "Tokens found", cached)
        if disk := stats.disk:
            name = "external_prefix_cache"
            yield self._counter(f"{name}_queries", "Tokens looked up on disk", disk.queried_tokens)
            yield self._counter(f"{name}_hits", "Tokens read from disk", disk.hit_tokens)
            yield self._gauge(f"{name}_bytes", "The size of the files on disk", disk.used_bytes)
        yield self._counter("generation_tokens", "Tokens generated", stats.tokens.generated)
        yield self._counter("num_preemptions", "Sequences preempted", stats.preemptions)

    def _speculation(self) -> Iterator[Metric]:
        totals = self._engine.stats().speculation.totals
        for name, help, value in (
            ("num_drafts", "Drafts verified", totals.num_spec_steps),
            ("num_draft_tokens", "Their tokens", totals.num_draft_tokens),
            ("num_accepted_tokens", "Those that were kept", totals.num_accepted_draft_tokens),
            ("num_emitted_tokens", "Those kept, and the target's own", emitted_tokens(totals)),
        ):
            yield self._counter(f"spec_decode_{name}", help, value)
        for name, help, share in (
            ("draft_acceptance_rate", "Accepted over drafted", totals.draft_acceptance_rate),
            ("efficiency", "Emitted over rows verified", system_efficiency(totals)),
        ):
            yield self._gauge(f"spec_decode_{name}", help, share)

        by_position = CounterMetricFamily(
            "vllm:spec_decode_num_accepted_tokens_per_pos",
            "Drafts whose token at this position was kept",
            labels=[*self._labels, "position"],
        )
        histogram = totals.acceptance_histogram
        for position in range(max(1, len(histogram) - 1)):
            kept = sum(histogram[position + 1 :])
            by_position.add_metric([*self._labels.values(), str(position)], kept)
        yield by_position

    def _gauge(self, name: str, help: str, value: float, **labels: str) -> Metric:
        labels = self._labels | labels
        family = GaugeMetricFamily(f"vllm:{name}", help, labels=list(labels))
        family.add_metric(list(labels.values()), value)
        return family

    def _counter(self, name: str, help: str, value: float) -> Metric:
        family = CounterMetricFamily(f"vllm:{name}", help, labels=list(self._labels))
        family.add_metric(list(self._labels.values()), value)
        return family
