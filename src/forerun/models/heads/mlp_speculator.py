"""IBM's MLP speculator: stage i mixes a state with token t + 1 + i, and guesses the next."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from forerun.backends.ops import Linear, Matrix, Norm, Ops, Tensor
from forerun.models.heads.heads_reader import HeadsReader
from forerun.models.heads.network import DraftStage, Heads
from forerun.models.model import ModelConfig

_EPSILON = 1e-6


@dataclass(eq=False)
class _MlpStage(DraftStage):
    width: int
    input_norm: Norm | None
    projection: Linear
    embedding: Matrix = field()  # required here
    embedding_weight: float
    norm: Norm
    lm_head: Linear

    def step(self, ops: Ops, x: Tensor) -> Tensor:
        x = ops.norm(x, self.input_norm) if self.input_norm else x
        token = ops.scale(ops.embed(self.embedding), self.embedding_weight)
        x = ops.add(ops.linear(x, self.projection), token)
        return ops.activate(ops.norm(x, self.norm), "gelu")


def embedding_weight(stages: int, width: int) -> float:
    """The weight of a token's embedding, where the projected state's is 1."""
    state_weight = math.pow(0.5, 0.5 / stages)
    return math.sqrt((1 - state_weight**2) * width / 2) / state_weight


class MlpSpeculator(Heads):
    """An MLP speculator, whose stages may have tied weights."""

    method = "mlp_speculator"

    def __init__(self, config: ModelConfig, weights: HeadsReader) -> None:
        prefix = weights.prefix("speculator.")
        hidden = weights.base.hidden_size
        count = config.size("n_predict", 3, high=1024)
        width = config.size("inner_dim" if config.raw("inner_dim") else "emb_dim")
        tied = config.flag("tie_weights", False)

        input_norm = None
        if config.flag("scale_input", False):
            input_norm = Norm(np.full(hidden, 2**-0.5, np.float32), _EPSILON)

        def stage(i: int) -> _MlpStage:
            inputs = width if i else hidden
            projection = weights.linear(f"{prefix}proj.{i}", width, inputs)
            if tied and i:
                return replace(self.stages[0], width=inputs, input_norm=None, projection=projection)
            gain = weights.vector(f"{prefix}ln.{i}.weight", width)
            norm = Norm(gain, _EPSILON, weights.vector(f"{prefix}ln.{i}.bias", width))
            return _MlpStage(
                inputs,
                None if i else input_norm,
                projection,
                weights.token_table(f"{prefix}emb.{i}", width),
                embedding_weight(count, width),
                norm,
                weights.projection(f"{prefix}head.{i}", width, None),
            )

        self.stages: list[_MlpStage] = []
        for i in range(count):
            self.stages.append(self.stages[1] if tied and i > 1 else stage(i))
            if tied and i:  # some writers store each tied copy
                for name in ("emb.{}.weight", "ln.{}.weight", "ln.{}.bias", "head.{}.weight"):
                    weights.ignore(prefix + name.format(i))
                weights.ignore(f"{prefix}proj.{i}.weight")

        self.depth = count
        self.description = f"{'a tied' if tied else 'an'} MLP speculator of {count} stages"
