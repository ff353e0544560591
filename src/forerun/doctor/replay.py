"""Shows a drafter a known answer, from each of its tokens in turn, and collects its logits.

The engine alone cannot say how a drafter fares at a position that its drafts never reach. Here
every chain holds the right tokens, and runs through the code that drafts when serving.
"""

import time
from collections.abc import Iterator
from typing import NamedTuple

from forerun.backends.backend import Rows, Span
from forerun.cache.states import Advance
from forerun.core.sequence import Sequence
from forerun.doctor.probe import Transcript
from forerun.engine.engine import Engine
from forerun.sampling.sampler import Sampler
from forerun.speculation.draft import DraftLimits, DraftTree
from forerun.speculation.drafter import DraftBatch
from forerun.speculation.drafters.autoregressive import AnyAutoregressiveDrafter
from forerun.speculation.drafters.heads.base import HeadsDrafter
from forerun.speculation.drafters.model.base import SelfDrafter
from forerun.speculation.planning.calibration import Calibration
from forerun.speculation.planning.planner import RowPrices


class Guess(NamedTuple):
    """A drafter's logits for one token of a transcript."""

    place: int  # in the transcript, of the token that is guessed
    depth: int  # from 0
    logits: Rows
    seconds: float


def replay(
    engine: Engine,
    drafter: AnyAutoregressiveDrafter,
    transcript: Transcript,
    depth: int,
    stride: int = 1,
) -> Iterator[Guess]:
    """Guesses up to `depth` tokens from every `stride`th root. Leaves the engine reset."""
    tokens, prompt_length, rules, states = transcript
    if drafter.reads_states:  # its cached KV may come from other states than these
        engine.reset()
    known = tokens[:prompt_length]
    sequence = Sequence(known, prompt_length, len(tokens), Sampler(rules, known, 0))
    engine.cache.allocate(sequence)
    # A tight budget for windows may not hold the whole answer at once.
    tokens = tokens[: engine.cache.reserve(sequence, len(tokens))]
    reads_kv = isinstance(drafter, SelfDrafter) or (
        isinstance(drafter, HeadsDrafter) and drafter.reads_target_kv
    )
    observed = 0

    calibration, limits = Calibration(), DraftLimits(depth, depth, fixed=True)
    # In ascending order, since a recurrent state cannot go back.
    for root in reversed(range(len(tokens) - 2, prompt_length - 1, -stride)):
        known += tokens[len(known) : root + 1]
        if drafter.reads_states:
            drafter.observe(sequence, observed, states.pick(slice(observed, root)))
            observed = root
        if reads_kv:
            _prefill_target(engine, sequence, root)
            engine.cache.reserve(sequence, min(root + depth, len(tokens)))
        tree = DraftTree(sequence, limits, calibration, engine.input_processor.vocab_size)
        if not drafter.takes(tree):
            continue
        batch = DraftBatch([tree], [], RowPrices(), calibration, time.perf_counter, False)
        passes = drafter.follow(batch, tree, tokens[root + 1 : root + 1 + depth])
        for at, (logits, seconds) in enumerate(passes):
            yield Guess(root + 1 + at, at, logits, seconds)
    engine.reset()


def _prefill_target(engine: Engine, sequence: Sequence, end: int) -> None:
    """Computes and commits the tokens before `end`, for a drafter that reads the target's cache."""
    cache, start = engine.cache, sequence.computed
    cache.reserve(sequence, end)
    [states] = cache.lend_states([Advance(sequence, start, end)])
    tables = cache.target_tables(sequence)
    engine.runner.forward([Span(sequence.tokens[start:end], start, tables, states=states)])
    cache.commit(sequence, end)
