"""The small networks that tie a block's guesses into a chain. A block's rows are computed before
any token is chosen, so these correct a row's logits for the token that is chosen before it."""

import numpy as np
from numpy.typing import NDArray

from forerun.backends.ops import Linear, Ops, Tensor
from forerun.models.heads.heads_reader import HeadsReader
from forerun.models.model import ModelConfig

_MARKOV_TABLE = "markov_head.markov_w1"


class MarkovHead:
    """DSpark's low-rank bias of a row's logits. Each row's token is the one before its guess."""

    def __init__(
        self, config: ModelConfig, weights: HeadsReader, token_map: NDArray[np.int64] | None
    ) -> None:
        width, table = config.size("hidden_size"), f"{_MARKOV_TABLE}.weight"
        shape = weights.shape_of(table) if weights.has(table) else ()
        self.rank = rank = shape[-1] if shape else config.size("markov_rank", 256)
        self.table = weights.token_table(_MARKOV_TABLE, rank)
        self._projection = weights.projection("markov_head.markov_w2", rank, token_map)
        self._kind = config.choice("markov_head_type", "vanilla", ("vanilla", "gated", "rnn"))
        if self._kind == "gated":
            self._mixer = weights.linear("markov_head.gate_proj", rank, width + rank, True)
        elif self._kind == "rnn":
            self._mixer = weights.linear("markov_head.joint_proj", 3 * rank, width + 2 * rank, True)

    def __call__(self, ops: Ops, hidden: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """The bias, and the state for the next row. The first row's state is zeros."""
        x = ops.embed(self.table)
        if self._kind == "gated":
            x = ops.gate(ops.linear(ops.concatenate(hidden, x), self._mixer), x, "sigmoid")
        elif self._kind == "rnn":
            mixed = ops.linear(ops.concatenate(state, x, hidden), self._mixer)
            gates, fresh, output = ops.split(mixed, self.rank, self.rank, self.rank)
            taken = ops.gate(ops.scale(gates, -1.0), ops.activate(fresh, "tanh"), "sigmoid")
            state = ops.add(ops.gate(gates, state, "sigmoid"), taken)
            return ops.linear(ops.activate(output, "tanh"), self._projection), state
        return ops.linear(x, self._projection), x


class ConfidenceHead:
    """DSpark's estimate of the chance that a row's guess is accepted."""

    def __init__(self, weights: HeadsReader, width: int, markov: MarkovHead | None) -> None:
        name = "confidence_head.proj"
        stored = weights.shape_of(f"{name}.weight") if weights.has(f"{name}.weight") else ()
        self._table = markov.table if markov and stored[-1:] != (width,) else None
        inputs = width + (self._table.inputs if self._table else 0)
        if stored == (inputs,):  # GGUF drops an axis of one
            weights.provide(
                f"{name}.weight", weights.tensor(f"{name}.weight", inputs).reshaped(1, inputs)
            )
        weights.mark_sensitive(name)
        self._layer = weights.linear(name, 1, inputs, weights.has(f"{name}.bias"))

    def __call__(self, ops: Ops, hidden: Tensor) -> Tensor:
        """[rows, 1]. Each row's token is the one before its guess."""
        x = ops.concatenate(hidden, ops.embed(self._table)) if self._table else hidden
        return ops.activate(ops.linear(x, self._layer), "sigmoid")


class CandidateSelector:
    """DFlash2's score for each of a row's `top_k` best tokens, given the token before. It adds to
    their logits, and no other token can be drafted."""

    def __init__(self, config: ModelConfig, weights: HeadsReader) -> None:
        self.rank = rank = config.size("selector_rank", 256)
        self.predecessors, self.successors = (
            weights.token_table(f"candidate_selector.{side}_codebook", rank)
            for side in ("predecessor", "successor")
        )
        self.top_k = config.size("selector_top_k", 16, high=self.successors.outputs)
        name = "candidate_selector.hidden_projection"
        self._projection: Linear = weights.linear(name, rank, config.size("hidden_size"))

    def query(self, ops: Ops, hidden: Tensor) -> Tensor:
        """[rows, rank]. Each row's token is the one before its guess."""
        projected = ops.linear(hidden, self._projection)
        return ops.gate(ops.embed(self.predecessors), projected, "identity")

    def score(self, ops: Ops, queries: Tensor) -> Tensor:
        """[rows, 1]. Each row's token is a candidate."""
        return ops.dots(queries, ops.embed(self.successors), 1)
