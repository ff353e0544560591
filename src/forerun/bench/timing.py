"""Runs batches of requests to their end, and says how long their parts took."""

from collections.abc import Callable, Iterator, Sequence
from itertools import cycle, islice
from typing import NamedTuple, TypeVar

from forerun.engine.engine import Engine
from forerun.engine.request import Request
from forerun.outputs import RequestOutput
from forerun.prompt_files import PromptRecord

Setting = TypeVar("Setting")


class Timing(NamedTuple):
    """A batch's outputs, and the times of its two phases."""

    outputs: list[RequestOutput]
    first_token_seconds: float  # the mean wait
    decode_seconds: float  # from the batch's first token to its last
    decode_tokens: int  # those after each answer's first


def time_batch(engine: Engine, requests: list[Request]) -> Timing:
    for _ in engine.run(requests):
        pass
    outputs = [request.output() for request in requests]
    moments = [output.metrics for output in outputs]
    firsts = [m.first_token_time or m.arrival_time for m in moments]
    waits = [first - m.arrival_time for first, m in zip(firsts, moments, strict=True)]
    last = max(m.last_token_time or m.arrival_time for m in moments)
    sequences = [choice.sequence for request in requests for choice in request.choices]
    tokens = sum(max(0, sequence.generated - 1) for sequence in sequences)
    return Timing(outputs, sum(waits) / len(waits), last - min(firsts), tokens)


def take_turns(
    engine: Engine,
    batches: Sequence[list[PromptRecord]],
    settings: Sequence[Setting],
    requests_for: Callable[[list[PromptRecord], Setting], list[Request]],
) -> Iterator[dict[Setting, Timing]]:
    """Times each batch under every setting, in rotating order.

    The target prefills a prompt once for all of them. Drafters start each run empty, so their
    prefill counts as decoding time.
    """
    for turn, batch in enumerate(batches):
        engine.reset()
        one_token = {"max_tokens": 1, "min_tokens": 0}
        brief = [PromptRecord(record.place, record.fields | one_token) for record in batch]
        time_batch(engine, requests_for(brief, settings[0]))
        timings = {}
        for setting in islice(cycle(settings), turn, turn + len(settings)):
            engine.forget_drafter_prefills()
            timings[setting] = time_batch(engine, requests_for(batch, setting))
        yield timings
