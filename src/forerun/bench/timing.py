"""Runs a batch of requests to its end, and says how long its parts took."""

from typing import NamedTuple

from forerun.engine.engine import Engine
from forerun.engine.request import Request
from forerun.outputs import RequestOutput


class Timing(NamedTuple):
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
