"""IBM's MLP speculator: stage i mixes a state with token t + 1 + i, and guesses the next."""

import math
from typing import NamedTuple

import numpy as np

from forerun.backends.ops import Linear, Matrix, Norm, Ops, Tensor
from forerun.models.heads.heads_reader import HeadsReader
from forerun.models.heads.network import Heads
from forerun.models.model import ModelConfig

_EPSILON = 1e-6


class _Stage(NamedTuple):
    projection: Linear
    embedding: Matrix
    norm: Norm
    head: Linear


def embedding_weight(stages: int, width: int) -> float:
    """Of a token's embedding, beside the projected state."""
    state_weight = math.pow(0.5, 0.5 / stages)
    return math.sqrt((1 - state_weight**2) * width / 2) / state_weight


class MlpSpeculator(Heads):
    def __init__(self, config: ModelConfig, weights: HeadsReader) -> None:
        prefix = weights.prefix("speculator.")
        hidden = weights.base.hidden_size
        count = config.size("n_predict", 3, high=1024)
        self.width = config.size("inner_dim" if config.values.get("inner_dim") else "emb_dim")
        tied = config.flag("tie_weights", False)

        def stage(i: int) -> _Stage:
            width = self.width
            projection = weights.linear(f"{prefix}proj.{i}", width, width if i else hidden)
            if tied and i:
                return self.stages[0]._replace(projection=projection)
            gain = weights.vector(f"{prefix}ln.{i}.weight", width)
            norm = Norm(gain, _EPSILON, weights.vector(f"{prefix}ln.{i}.bias", width))
            embedding = weights.table(f"{prefix}emb.{i}", width)
            head = weights.projection(f"{prefix}head.{i}", width, None)
            return _Stage(projection, embedding, norm, head)

        self.stages: list[_Stage] = []
        for i in range(count):
            self.stages.append(self.stages[1] if tied and i > 1 else stage(i))
            if tied and i:  # some writers store each tied copy
                for name in ("emb.{}.weight", "ln.{}.weight", "ln.{}.bias", "head.{}.weight"):
                    weights.ignore(prefix + name.format(i))
                weights.ignore(f"{prefix}proj.{i}.weight")

        self._input_norm = None
        if config.flag("scale_input", False):
            self._input_norm = Norm(np.full(hidden, 2**-0.5, np.float32), _EPSILON)
        self._embedding_weight = embedding_weight(count, self.width)
        self.depth = count
        self.description = f"{'a tied' if tied else 'an'} MLP speculator of {count} stages"

    def step(self, ops: Ops, index: int, x: Tensor) -> Tensor:
        """`x` is the target's state for the first stage, and then the stage before's."""
        stage = self.stages[index]
        if index == 0 and self._input_norm:
            x = ops.norm(x, self._input_norm)
        token = ops.scale(ops.embed(stage.embedding), self._embedding_weight)
        x = ops.add(ops.linear(x, stage.projection), token)
        return ops.activate(ops.norm(x, stage.norm), "gelu")

    def logits(self, ops: Ops, index: int, x: Tensor) -> Tensor:
        return ops.linear(x, self.stages[index].head)
