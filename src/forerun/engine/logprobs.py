"""Logprobs as a request gets them, for its answer and its prompt."""

from forerun.backends.backend import Rows
from forerun.backends.readout import RowLogprobs, logprobs_of
from forerun.checkpoints.tokenizer import Tokenizer
from forerun.engine.request import Request
from forerun.engine.scheduler import Chunk
from forerun.models.runner import Runner
from forerun.outputs import Logprob

# Bounds the memory for a prompt's logits.
_SCORED_ROWS_AT_ONCE = 64


def named_logprobs(tokenizer: Tokenizer, token: int, logprobs: RowLogprobs) -> dict[int, Logprob]:
    """One row's logprobs: the token's own first, then the top ones, each with its text."""
    logprob, rank, top = logprobs
    text_of = tokenizer.token_text
    found = {token: Logprob(logprob, rank, text_of(token))}
    for place, (other, other_logprob) in enumerate(top, 1):
        if other != token:
            found[other] = Logprob(other_logprob, place, text_of(other))
    return found


def score_prompt(
    runner: Runner, tokenizer: Tokenizer, request: Request, chunk: Chunk, hidden: Rows
) -> None:
    """Computes the prompt logprobs of a chunk, whose hidden states are given.

    Row i gives the logprobs of prompt token i + 1. A preempted prompt skips those it has.
    """
    prompt, scores = request.prompt_token_ids, request.prompt_logprobs
    end = min(chunk.end, len(prompt) - 1)
    top = request.params.prompt_logprobs or 0
    for first in range(len(scores) - 1, end, _SCORED_ROWS_AT_ONCE):
        last = min(end, first + _SCORED_ROWS_AT_ONCE)
        tokens = prompt[first + 1 : last + 1]
        rows = hidden[first - chunk.start : last - chunk.start]
        logits = runner.logits(rows, [chunk.sequence.adapter] * len(tokens))
        found = logprobs_of(runner.backend, logits, tokens, top)
        scores += (named_logprobs(tokenizer, *each) for each in zip(tokens, found, strict=True))
    chunk.sequence.reads_cache = len(scores) == len(prompt)
