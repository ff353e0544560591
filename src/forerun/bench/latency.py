"""Time to the first token and for each later one, on random prompts of a set length."""

import random
from typing import Any

import numpy as np

from forerun.bench.report import Report, setup_of, spread
from forerun.bench.timing import Timing, time_batch
from forerun.engine.engine import Engine
from forerun.errors import OptionError
from forerun.sampling.params import SamplingParams


def bench_latency(
    engine: Engine,
    sampling: dict[str, Any],
    *,
    input_length: int,
    output_length: int,
    batch_size: int,
    iterations: int,
    warmups: int,
) -> Report:
    input_processor = engine.input_processor
    if input_length + output_length > input_processor.max_model_len:
        raise OptionError(
            "--input-len plus --output-len exceed the context of "
            f"{input_processor.max_model_len} tokens."
        )
    params = SamplingParams(**{"ignore_eos": True, "max_tokens": output_length, **sampling})
    tokens = random.Random(0)

    def run_once() -> Timing:
        engine.reset()
        prompts = [
            tokens.choices(range(input_processor.vocab_size), k=input_length)
            for _ in range(batch_size)
        ]
        return time_batch(
            engine, [input_processor.request({"prompt_token_ids": p}, params) for p in prompts]
        )

    timings = [run_once() for _ in range(warmups + iterations)][warmups:]
    measures = {"time to first token": [timing.first_token_seconds for timing in timings]}
    if all(timing.decode_tokens for timing in timings):
        answers = batch_size * (params.best_of or params.n)
        measures["time per token"] = [t.decode_seconds * answers / t.decode_tokens for t in timings]
    rows = [spread(name, seconds) for name, seconds in measures.items()]
    shape = f"{batch_size} x ({input_length} tokens in, {output_length} out)"
    latencies = [_batch_seconds(timing) for timing in timings]
    percentiles = {str(p): float(np.percentile(latencies, p)) for p in (10, 25, 50, 75, 90, 99)}
    results = {
        "model_id": engine.config.model,
        "avg_latency": float(np.mean(latencies)),
        "latencies": latencies,
        "percentiles": percentiles,
    }
    notes = [
        f"Avg latency: {results['avg_latency']:.6f} seconds",
        *(f"{p}% percentile latency: {seconds:.6f} seconds" for p, seconds in percentiles.items()),
        "Random prompts say little about acceptance; `bench speculation` uses real ones.",
    ]
    return Report(setup_of(engine) | {"batch": shape}, rows, notes, results=results)


def _batch_seconds(timing: Timing) -> float:
    moments = [output.metrics for output in timing.outputs]
    return max(m.finished_time or 0 for m in moments) - min(m.arrival_time for m in moments)
