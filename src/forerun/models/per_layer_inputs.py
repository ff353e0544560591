"""Gemma 4's per-layer embeddings: each token brings a short input of its own to every layer."""

import numpy as np

from forerun.backends.ops import Activation, Linear, Norm, Ops, Tensor
from forerun.checkpoints.weight_reader import WeightReader
from forerun.models.blocks import Block
from forerun.models.model import ModelConfig


class PerLayerInputs:
    """A layer's input is (a row of a table + a normed projection of the embedding) / sqrt(2).

    The table can be larger than the rest of the model, and a pass reads only its tokens' rows.
    """

    def __init__(self, config: ModelConfig, weights: WeightReader) -> None:
        self._weights = weights
        self._hidden = config.size("hidden_size")
        self._layers = config.size("num_hidden_layers")
        self._width = config.size("hidden_size_per_layer_input")
        total = self._layers * self._width
        tokens = config.size("vocab_size_per_layer_input", 262144, low=config.size("vocab_size"))
        self._table = weights.lookup_table("model.embed_tokens_per_layer", tokens, total)
        self._projection = self._read("model.per_layer_model_projection", total, self._hidden)
        gain = weights.vector("model.per_layer_projection_norm.weight", self._width)
        self._norm = Norm(gain * np.float32(0.5**0.5), config.number("rms_norm_eps", 1e-6))
        self._inputs: list[Tensor] = []  # by layer, of the pass that is being run or recorded

    def prepare(self, ops: Ops, embeddings: Tensor) -> None:
        """Starts a pass, with one product for all layers. The embeddings are not yet scaled."""
        projected = ops.norm(ops.linear(embeddings, self._projection), self._norm)
        rows = ops.scale(ops.embed(self._table), (self._width / 2) ** 0.5)
        self._inputs = ops.split(ops.add(projected, rows), *[self._width] * self._layers)

    def read_branch(self, name: str, layer: int, activation: Activation) -> Block:
        """What a layer makes of its input, which the residual stream gates."""
        gate = self._read(f"{name}.per_layer_input_gate", self._width, self._hidden)
        output = self._read(f"{name}.per_layer_projection", self._hidden, self._width)
        return lambda ops, x: ops.linear(
            ops.gate(ops.linear(x, gate), self._inputs[layer], activation), output
        )

    def _read(self, name: str, outputs: int, inputs: int) -> Linear:
        self._weights.mark_sensitive(name)  # these are 2% of the weights that a pass reads
        return self._weights.linear(name, outputs, inputs)
