"""Tokens a second when all requests are there from the start, as in a batch job."""

import time
from typing import Any

from forerun.bench.datasets import BenchRequest
from forerun.bench.report import Report, setup_of
from forerun.bench.timing import time_batch
from forerun.engine.engine import Engine
from forerun.engine.request import Request
from forerun.errors import OptionError


def bench_throughput(
    engine: Engine,
    samples: list[BenchRequest],
    sampling: dict[str, Any],
    *,
    as_chat: bool = False,
    warmups: int = 0,
) -> Report:
    """Times all samples as one offline batch.

    Every answer has its full length, unless `sampling` turns ignore_eos off.
    """
    defaults = {"ignore_eos": True} | sampling
    context = engine.input_processor.max_model_len

    def request_of(sample: BenchRequest) -> Request:
        request = sample.record(as_chat).request(engine.input_processor, defaults, not as_chat)
        if len(request.prompt_token_ids) + sample.output_len > context:
            raise OptionError(
                f"A prompt of {len(request.prompt_token_ids)} tokens and its answer of "
                f"{sample.output_len} exceed the context of {context} tokens."
            )
        return request

    if warmups:
        time_batch(engine, list(map(request_of, samples[:warmups])))
        engine.reset()
    started = time.perf_counter()
    outputs = time_batch(engine, list(map(request_of, samples))).outputs
    seconds = time.perf_counter() - started

    prompt_tokens = sum(len(output.prompt_token_ids) for output in outputs)
    output_tokens = sum(len(answer.token_ids) for output in outputs for answer in output.outputs)
    row = {
        "elapsed_time": seconds,
        "num_requests": len(outputs),
        "total_num_tokens": prompt_tokens + output_tokens,
        "requests_per_second": len(outputs) / seconds,
        "tokens_per_second": (prompt_tokens + output_tokens) / seconds,
        "output_tokens_per_second": output_tokens / seconds,
    }
    notes = [
        f"Throughput: {row['requests_per_second']:.2f} requests/s, "
        f"{row['tokens_per_second']:.2f} total tokens/s, "
        f"{row['output_tokens_per_second']:.2f} output tokens/s",
        f"Total num prompt tokens:  {prompt_tokens}",
        f"Total num output tokens:  {output_tokens}",
        *engine.stats().speculation.describe_drafters(),
    ]
    return Report(setup_of(engine), [row], notes, results={"model_id": engine.config.model} | row)
