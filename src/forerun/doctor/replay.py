"""Shows a drafter a known answer, from each of its tokens in turn, and collects its logits.

The engine alone cannot say how a drafter fares at a position that its drafts never reach. Here
every chain holds the right tokens, and runs through the code that drafts when serving.
"""

import time
from collections.abc import Iterator
from typing import NamedTuple

from forerun.backends.backend import Rows, Span
from forerun.doctor.trial import Transcript
from forerun.engine.blocks import extend_hashes
from forerun.engine.engine import Engine
from forerun.sampling.sampler import Sampler
from forerun.speculation.calibration import Calibration
from forerun.speculation.context import Context
from forerun.speculation.draft import DraftTree, Limits
from forerun.speculation.drafter import Round
from forerun.speculation.planner import RowPrices
from forerun.speculation.stepping import SteppingDrafter


class Guess(NamedTuple):
    place: int  # in the transcript, of the token that is guessed
    depth: int  # from 0
    logits: Rows
    seconds: float


def replay(
    engine: Engine, drafter: SteppingDrafter, transcript: Transcript, depth: int, stride: int = 1
) -> Iterator[Guess]:
    tokens, prompt_length, rules, states = transcript
    table = _block_table(engine, drafter, tokens)
    calibration = Calibration()

    def context_up_to(root: int) -> Context:
        known = tokens[: root + 1]
        sampler = Sampler(rules, known, seed=0)
        return Context(known, prompt_length, len(tokens), sampler, block_table=table)

    if drafter.reads_states:
        drafter.observe(context_up_to(len(tokens) - 1), 0, states)
    # From the end, since a draft overwrites the KV that lies after its root.
    for root in range(len(tokens) - 2, prompt_length - 1, -stride):
        context = context_up_to(root)
        if drafter.reads_states:
            drafter.observe(context, root - 1, states.pick([root - 1]))
        limits = Limits(depth, depth, fixed=True)
        tree = DraftTree(context, limits, calibration, engine.intake.vocab_size)
        if not drafter.takes(tree):
            continue
        drafter.expanded = {tree: []}
        round = Round([tree], [], RowPrices(), calibration, time.perf_counter, False)
        drafter.survey(round)
        drafter.catch_up(round, [tree])
        node = tree.root
        for index in range(root + 1, min(len(tokens), root + 1 + depth)):
            if node.parent and not drafter.can_expand(tree, node):
                break
            drafter.expanded[tree].append(node)
            started = time.perf_counter()
            logits = drafter.run({tree: [node]})[0][0]
            drafter.backend.wait()
            yield Guess(index, node.depth, logits, time.perf_counter() - started)
            node = node.add_child(tokens[index], drafter.name)
    engine.reset()


def _block_table(engine: Engine, drafter: SteppingDrafter, tokens: list[int]) -> list[int]:
    pool = engine.scheduler.pool
    if drafter.reads_states:
        engine.reset()
        return pool.start([], len(tokens))
    # Some drafters read the model's own KV. Most of it is still in the prefix cache.
    hashes: list[bytes] = []
    extend_hashes(hashes, tokens, len(tokens) - 1, pool.block_size)
    prefix = pool.cached_prefix(hashes)
    table, cached = pool.start(prefix, len(tokens)), len(prefix) * pool.block_size
    engine.runner.forward([Span(tokens[cached:], cached, table)])
    return table
