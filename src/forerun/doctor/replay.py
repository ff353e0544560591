"""Shows a drafter a known answer, from each of its tokens in turn, and collects its logits.

The engine alone cannot say how a drafter fares at a position that its drafts never reach. Here
every chain holds the right tokens, and runs through the code that drafts when serving.
"""

import time
from collections.abc import Iterator
from typing import NamedTuple

from forerun.backends.backend import Rows, Span
from forerun.cache.block_pool import extend_hashes
from forerun.core.sequence import Sequence
from forerun.doctor.probe import Transcript
from forerun.engine.engine import Engine
from forerun.sampling.sampler import Sampler
from forerun.speculation.draft import DraftLimits, DraftTree
from forerun.speculation.drafter import DraftBatch
from forerun.speculation.drafters.autoregressive import AutoregressiveDrafter
from forerun.speculation.planning.calibration import Calibration
from forerun.speculation.planning.planner import RowPrices


class Guess(NamedTuple):
    place: int  # in the transcript, of the token that is guessed
    depth: int  # from 0
    logits: Rows
    seconds: float


def replay(
    engine: Engine,
    drafter: AutoregressiveDrafter,
    transcript: Transcript,
    depth: int,
    stride: int = 1,
) -> Iterator[Guess]:
    tokens, prompt_length, rules, states = transcript
    table = _block_table(engine, drafter, tokens)
    calibration = Calibration()

    def context_up_to(root: int) -> Sequence:
        known = tokens[: root + 1]
        sampler = Sampler(rules, known, seed=0)
        return Sequence(known, prompt_length, len(tokens), sampler, block_table=table)

    if drafter.reads_states:
        drafter.observe(context_up_to(len(tokens) - 1), 0, states)
    # From the end, since a draft overwrites the KV that lies after its root.
    for root in range(len(tokens) - 2, prompt_length - 1, -stride):
        sequence = context_up_to(root)
        if drafter.reads_states:
            drafter.observe(sequence, root - 1, states.pick([root - 1]))
        limits = DraftLimits(depth, depth, fixed=True)
        tree = DraftTree(sequence, limits, calibration, engine.input_processor.vocab_size)
        if not drafter.takes(tree):
            continue
        drafter.expanded = {tree: []}
        batch = DraftBatch([tree], [], RowPrices(), calibration, time.perf_counter, False)
        drafter.survey(batch)
        drafter.prefill(batch, [tree])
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


def _block_table(engine: Engine, drafter: AutoregressiveDrafter, tokens: list[int]) -> list[int]:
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
