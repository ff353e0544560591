"""Guesses one token from the target's last hidden state, through a `StateMap` and the LM head."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from forerun.backends.backend import Precision, Rows, take_rows
from forerun.backends.ops import Linear, Matrix, Norm, Ops, Tensor
from forerun.backends.sampling import Ranking
from forerun.core.cost_model import NO_ATTENTION, BatchShape, CostModel
from forerun.core.sequence import DrafterState, Sequence
from forerun.models.runner import HiddenStates, Runner
from forerun.models.source import ModelSource
from forerun.speculation.draft import DraftTree
from forerun.speculation.drafter import DraftBatch
from forerun.speculation.drafters.autoregressive import AutoregressiveDrafter
from forerun.speculation.drafters.draft_head import DraftHead
from forerun.speculation.drafters.linear.state_map import StateMap, map_path
from forerun.speculation.expansion import Expansion
from forerun.speculation.planning.pacing import Frontier
from forerun.speculation.tree import Node

# The LM head is as sure of a guessed state as of a true one.
_TRUST = 0.4


@dataclass
class _NewestState:
    index: int = -1  # of its own token
    row: Rows = None


class LinearDrafter(AutoregressiveDrafter[Expansion]):
    """The drafter of a model that has been warmed. Until then it takes no tree."""

    reads_prompt = False
    usual_rate = 0.25

    def __init__(self, runner: Runner, source: ModelSource) -> None:
        super().__init__("linear", runner.backend, CostModel(NO_ATTENTION))
        self.warmed_tokens = 0
        self._runner = runner
        self._source = source
        self._path = map_path(source)
        self._head: DraftHead | None = None
        self._logits: Callable[[list[int], Rows], Rows] | None = None
        self._newest = DrafterState(lambda _: _NewestState())
        self._file: tuple[int, int] | None = None  # the inode and time of the one last looked at
        self.refresh()

    def refresh(self) -> None:
        """Takes up the map on disk, if that has changed."""
        try:
            status = self._path.stat()
        except OSError:
            return
        if self._file != (status.st_ino, status.st_mtime_ns):
            self._file = status.st_ino, status.st_mtime_ns
            if state_map := StateMap.read(self._path, self._source):
                self._load(state_map)

    def observe(self, sequence: Sequence, start: int, states: HiddenStates) -> None:
        last = len(states.hidden) - 1
        if start + last == len(sequence.tokens) - 2:
            newest = self._newest.of(sequence)
            newest.index, newest.row = start + last, take_rows(self.backend, states.hidden, [last])

    def takes(self, tree: DraftTree) -> bool:
        return super().takes(tree) and self._newest.of(tree.sequence).index == tree.start - 1

    def begin(self, batch: DraftBatch, tree: DraftTree) -> Expansion:
        return Expansion(tree)

    def can_expand(self, expansion: Expansion, node: Node) -> bool:
        return False  # a guess from a guessed state is seldom right

    def reweigh(self, row: int, ranking: Ranking) -> Ranking:
        return [(token, share * _TRUST) for token, share in ranking]

    def run(self, frontier: Frontier[Expansion]) -> tuple[Rows, BatchShape]:
        assert self._logits
        trees = [expansion.tree for expansion in frontier]
        states = self.backend.concatenate([self._newest.of(tree.sequence).row for tree in trees])
        return self._logits([tree.root.token for tree in trees], states), BatchShape(len(trees))

    def _load(self, state_map: StateMap) -> None:
        backend, model = self.backend, self._runner.model
        outputs, inputs = state_map.weights.shape
        matrix = Matrix("state map", outputs, inputs, "float16", lambda: state_map.weights)
        quantization = None if backend.drafter_quantization == "none" else "int8"
        weights = backend.load([matrix], Precision(None, quantization), lambda _: None)

        unit = Norm(np.ones(model.embedding.inputs, np.float32), 1e-12)

        def next_state(ops: Ops, state: Tensor, token: Tensor) -> list[Tensor]:
            return [ops.linear(ops.concatenate(state, ops.norm(token, unit)), layer)]

        layer, embed = Linear(matrix, state_map.bias), self._runner.embedder()
        guess = backend.compile(
            next_state, weights, None, [model.hidden_size, model.embedding.inputs]
        )
        head = self._head = self._head or DraftHead(
            backend, self._runner.weights, model.logits, model.hidden_size
        )
        self._logits = lambda tokens, states: head(guess((), states, embed(tokens))[0])
        self.warmed_tokens, self.reads_states = state_map.tokens, True
