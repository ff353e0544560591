"""Granite's dense models: Llama with its embeddings, scores, branches and logits scaled."""

from typing import Any

from forerun.backends.ops import Attention, Ops, Tensor
from forerun.checkpoints.weight_reader import WeightReader
from forerun.models.architectures.llama import Llama
from forerun.models.blocks import Block, SelfAttention
from forerun.models.model import ModelConfig


class Granite(Llama):
    """The dense Granite architecture."""

    def __init__(self, config: ModelConfig, weights: WeightReader) -> None:
        super().__init__(config, weights)
        self.embedding_factor = config.number("embedding_multiplier", 1.0)
        self.logit_factor = 1 / config.number("logits_scaling", 1.0, low=1e-6)

    def read_attention(self, name: str, layer: int, **variant: Any) -> Block:
        config = self.config
        attention = Attention(layer, config.number("attention_multiplier", 1.0), self.window(layer))
        return self.scaled(
            SelfAttention(config, self.weights, name, layer, self.rotary, attention=attention)
        )

    def read_mlp(self, layer_name: str, layer: int) -> Block:
        return self.scaled(super().read_mlp(layer_name, layer))

    def scaled(self, branch: Block) -> Block:
        factor = self.config.number("residual_multiplier", 1.0)
        return branch if factor == 1 else lambda ops, x: ops.scale(branch(ops, x), factor)

    def embed(self, ops: Ops) -> Tensor:
        return ops.scale(super().embed(ops), self.embedding_factor)

    def logits(self, ops: Ops, hidden: Tensor) -> Tensor:
        return super().logits(ops, ops.scale(hidden, self.logit_factor))


MODEL_TYPES = {"granite": Granite}
