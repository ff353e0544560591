"""The figures of a load test, under vLLM's keys."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

import numpy as np

from forerun.bench.client import Json, Trace
from forerun.bench.report import Report, spread
from forerun.errors import ForerunError

# vLLM's name for each latency, and its row in the table.
LATENCIES = {
    "ttft": "time to first token",
    "tpot": "time per token",
    "itl": "time between chunks",
    "e2el": "whole request",
}
_LABELS = {
    "completed": "Successful requests",
    "failed": "Failed requests",
    "duration": "Benchmark duration (s)",
    "total_input_tokens": "Total input tokens",
    "total_output_tokens": "Total generated tokens",
    "request_throughput": "Request throughput (req/s)",
    "request_goodput": "Request goodput (req/s)",
    "output_throughput": "Output token throughput (tok/s)",
    "total_token_throughput": "Total token throughput (tok/s)",
    "spec_decode_acceptance_rate": "Acceptance rate (%)",
    "spec_decode_acceptance_length": "Acceptance length",
}


def summarize(
    traces: list[Trace],
    seconds: float,
    setup: Json,
    percentiles: Sequence[float] = (99,),
    goodput_ms: Mapping[str, float] | None = None,
    drafts: Mapping[str, float] | None = None,
) -> Report:
    """Builds a load test's report: throughput, latency percentiles, goodput and acceptance.

    A request is good if none of its latencies is above its bound in `goodput_ms`.

    `drafts` is what `Remote.draft_counters` gained during the run.
    """
    done = [trace for trace in traces if not trace.error]
    errors = [trace.error for trace in traces if trace.error]
    if not done:
        raise ForerunError(f"Every request failed ({errors[0]}).")
    each = list(map(_latencies, done))
    pooled = {name: [value for own in each for value in own[name]] for name in LATENCIES}
    good = sum(
        all(1000 * value <= ms for name, ms in (goodput_ms or {}).items() for value in own[name])
        for own in each
    )
    prompt_tokens = sum(trace.prompt_tokens for trace in done)
    output_tokens = sum(trace.tokens for trace in done)
    results: Json = {
        "duration": seconds,
        "completed": len(done),
        "failed": len(errors),
        "total_input_tokens": prompt_tokens,
        "total_output_tokens": output_tokens,
        "request_throughput": len(done) / seconds,
        "request_goodput": good / seconds if goodput_ms else None,
        "output_throughput": output_tokens / seconds,
        "total_token_throughput": (prompt_tokens + output_tokens) / seconds,
        **_peaks(done),
        **_speculation(drafts or {}),
    }
    labels = dict(_LABELS)
    for name, values in pooled.items():
        ms = 1000 * np.array(values or [0.0])
        figures = {"mean": ms.mean(), "median": np.median(ms), "std": ms.std()}
        figures |= {f"p{percent:g}": np.percentile(ms, percent) for percent in percentiles}
        for kind, value in figures.items():
            results[f"{kind}_{name}_ms"] = float(value)
            if kind != "std":
                labels[f"{kind}_{name}_ms"] = f"{kind.title()} {name.upper()} (ms)"

    notes = [
        f"{label + ':':40} {value:{'.2f' if isinstance(value, float) else ''}}"
        for key, label in labels.items()
        if (value := results.get(key)) is not None
    ]
    notes.append("A chunk may hold several tokens.")
    if not all(trace.usage for trace in done):
        notes.append("The server sent no usage, so each chunk counts as one token.")
    if errors:
        notes.append(f"{len(errors)} failed and are left out. The first: {errors[0]}.")
    rows = [spread(LATENCIES[name], values) for name, values in pooled.items() if values]
    return Report(setup, rows, notes, results=results)


def details(traces: list[Trace]) -> Json:
    """A list for each figure, with an entry for each request. Times are in seconds."""
    return {
        "input_lens": [trace.prompt_tokens for trace in traces],
        "output_lens": [0 if trace.error else trace.tokens for trace in traces],
        "start_times": [trace.sent for trace in traces],
        "ttfts": [trace.arrivals[0] if trace.arrivals else 0.0 for trace in traces],
        "itls": [[b - a for a, b in pairwise(trace.arrivals)] for trace in traces],
        "latencies": [trace.arrivals[-1] if trace.arrivals else 0.0 for trace in traces],
        "generated_texts": [trace.text for trace in traces],
        "errors": [trace.error or "" for trace in traces],
    }


def _latencies(trace: Trace) -> dict[str, list[float]]:
    first, last = trace.arrivals[0], trace.arrivals[-1]
    return {
        "ttft": [first],
        "tpot": [(last - first) / (trace.tokens - 1)] if trace.tokens > 1 else [],
        "itl": [b - a for a, b in pairwise(trace.arrivals)],
        "e2el": [last],
    }


def _peaks(done: list[Trace]) -> Json:
    """The peak token rate and concurrency.

    A chunk's count of tokens is unknown, so a request's are spread evenly over its chunks.
    """
    start = min(trace.sent for trace in done)
    tokens_by_second: dict[int, float] = defaultdict(float)
    for trace in done:
        for arrival in trace.arrivals:
            second = int(trace.sent + arrival - start)
            tokens_by_second[second] += trace.tokens / len(trace.arrivals)
    events = [(t.sent, 1) for t in done] + [(t.sent + t.arrivals[-1], -1) for t in done]
    return {
        "max_output_tokens_per_s": max(tokens_by_second.values()),
        "max_concurrent_requests": max(accumulate(change for _, change in sorted(events))),
    }


def _speculation(gained: Mapping[str, float]) -> Json:
    drafts, drafted, accepted = (
        int(gained.get(name, 0)) for name in ("drafts", "draft_tokens", "accepted_tokens")
    )
    if drafts <= 0 or drafted <= 0:
        return {}
    return {
        "spec_decode_acceptance_rate": 100 * accepted / drafted,
        "spec_decode_acceptance_length": 1 + accepted / drafts,
        "spec_decode_num_drafts": drafts,
        "spec_decode_draft_tokens": drafted,
        "spec_decode_accepted_tokens": accepted,
    }
