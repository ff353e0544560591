"""An engine's counters as the objects that vLLM's `get_metrics` returns."""

from dataclasses import dataclass

from forerun.engine.engine import Engine


@dataclass
class Metric:
    """A named figure, with Prometheus labels."""

    name: str
    labels: dict[str, str]


@dataclass
class Counter(Metric):
    """A total that only grows."""

    value: int


@dataclass
class Gauge(Metric):
    """A value at this moment."""

    value: float


@dataclass
class Vector(Metric):
    """A list of counters."""

    values: list[int]  # a counter for each position


@dataclass
class Histogram(Metric):
    """Cumulative counts of observations by bucket."""

    count: int
    sum: float
    buckets: dict[str, int]  # by upper bound, each including those before it; the last is "+Inf"


def read_metrics(engine: Engine) -> list[Metric]:
    """The engine's gauges, and its totals since it started."""
    stats, labels = engine.stats(), {"model_name": engine.config.model, "engine": "0"}
    drafts = stats.speculation.totals
    gauges = {
        "num_requests_running": stats.running,
        "num_requests_waiting": stats.waiting,
        "kv_cache_usage_perc": stats.kv_usage,
    }
    counters = {
        "num_preemptions": stats.preemptions,
        "prompt_tokens": stats.tokens.prompt,
        "generation_tokens": stats.tokens.generated,
        "prefix_cache_queries": stats.tokens.prompt if engine.config.enable_prefix_caching else 0,
        "prefix_cache_hits": stats.tokens.cached_prompt,
        "spec_decode_num_drafts": drafts.num_spec_steps,
        "spec_decode_num_draft_tokens": drafts.num_draft_tokens,
        "spec_decode_num_accepted_tokens": drafts.num_accepted_draft_tokens,
    }
    if disk := stats.disk:
        gauges["external_prefix_cache_bytes"] = disk.used_bytes
        counters["external_prefix_cache_queries"] = disk.queried_tokens
        counters["external_prefix_cache_hits"] = disk.hit_tokens
    steps = drafts.acceptance_histogram  # by the number of tokens accepted
    by_position = [sum(steps[count:]) for count in range(1, len(steps))]
    buckets = {f"{count}.0": sum(steps[: count + 1]) for count in range(len(steps))}
    return [
        *(Gauge(f"vllm:{name}", labels, value) for name, value in gauges.items()),
        *(Counter(f"vllm:{name}", labels, value) for name, value in counters.items()),
        Vector("vllm:spec_decode_num_accepted_tokens_per_pos", labels, by_position),
        Histogram(
            "forerun:accepted_tokens_per_draft",
            labels,
            drafts.num_spec_steps,
            drafts.num_accepted_draft_tokens,
            buckets | {"+Inf": drafts.num_spec_steps},
        ),
    ]
