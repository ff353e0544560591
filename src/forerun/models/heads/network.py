"""The protocol of draft heads. Serving, training and the doctor use it, and know no kind of heads.

A chain of drafts is computed in the same way for every kind:

    x = heads.read_target(ops, *states)
    for depth in range(length):
        stage = heads.stage(depth)
        x = stage.step(ops, x)
        logits = stage.logits(ops, x)
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from forerun.backends.cache_spec import KvShape
from forerun.backends.ops import Linear, Matrix, Ops, Tensor


class DraftStage:
    """The part of the heads that drafts at one depth."""

    width: int  # of the state that `step` takes
    lm_head: Linear  # stages that share one hold the same object
    embedding: Matrix | None = None  # the table that `step` looks each row's token up in

    def step(self, ops: Ops, x: Tensor) -> Tensor:
        """Turns the state before each row's token into the state at it, for the next stage."""
        return x

    def finish(self, ops: Ops, x: Tensor) -> Tensor:
        """Turns the result of `step` into what the LM head reads."""
        return x

    def logits(self, ops: Ops, x: Tensor) -> Tensor:
        """[rows, draft vocabulary], from the result of `step`."""
        return ops.linear(self.finish(ops, x), self.lm_head)


class Heads:
    """A network that drafts from the target's hidden states."""

    method: str  # as --speculative-config spells it
    description: str
    stages: Sequence[DraftStage]  # by depth
    depth: int | None = None  # the most tokens that they draft; with None the last stage repeats
    max_length: int | None = None  # of a sequence
    token_map: NDArray[np.int64] | None = None  # the target's id for each logit
    # The target's layers whose inputs they read, ascending. With none, they read its last state.
    aux_layers: tuple[int, ...] = ()
    # Heads with KV attend to earlier rows, so their first stage must run over the whole text.
    kv_shape: KvShape | None = None

    def read_target(self, ops: Ops, *states: Tensor) -> Tensor:
        """Turns the target's last state, or those of `aux_layers`, into the first stage's input."""
        return states[0]

    def stage(self, depth: int) -> DraftStage:
        return self.stages[min(depth, len(self.stages) - 1)]

    @property
    def states_read(self) -> int:
        """How many of the target's states `read_target` takes."""
        return len(self.aux_layers) or 1

    @property
    def embeddings(self) -> set[Matrix]:
        return {stage.embedding for stage in self.stages if stage.embedding}

    @property
    def lm_heads(self) -> set[Matrix]:
        return {stage.lm_head.matrix for stage in self.stages}

    @property
    def reads_tokens(self) -> bool:
        """Whether a draft depends on the drafts before it. If not, one pass serves a level."""
        return bool(self.embeddings)

    @property
    def table_rows(self) -> int:
        """The number of ids that can be embedded. Higher ones only pad the target's vocabulary."""
        return min((table.outputs for table in self.embeddings), default=0)
