"""Gemma 2: norms on both sides of each block, a window in every other layer, capped scores."""

from dataclasses import replace
from typing import Any, ClassVar

from forerun.backends.ops import Attention, Norm, Ops, Tensor
from forerun.checkpoints.weight_reader import WeightReader
from forerun.models.architectures.llama import Llama
from forerun.models.blocks import Block, GatedMlp, PreNormLayer, SelfAttention, then_norm
from forerun.models.model import ModelConfig


class Gemma2(Llama):
    """The Gemma 2 architecture."""

    defaults: ClassVar[dict[str, Any]] = {
        "vocab_size": 256000,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    }
    idle_keys: ClassVar[tuple[str, ...]] = ("hidden_act", "sliding_window", "sliding_window_size")
    has_layer_types = True

    def __init__(self, config: ModelConfig, weights: WeightReader) -> None:
        super().__init__(config, weights)
        self.logit_cap = self.config.number("final_logit_softcapping", 0)

    def read_layer(self, name: str, layer: int) -> Block:
        def norm(part: str) -> Norm:
            return self.read_norm(f"{name}.{part}_layernorm", self.hidden_size)

        return PreNormLayer(
            norm("input"),
            then_norm(self.read_attention(f"{name}.self_attn", layer), norm("post_attention")),
            norm("pre_feedforward"),
            then_norm(self.read_mlp(name, layer), norm("post_feedforward")),
        )

    def read_norm(self, name: str, size: int) -> Norm:
        """Reads a norm, whose gains Gemma stores less one."""
        stored = super().read_norm(name, size)
        return replace(stored, gain=stored.gain + 1)

    def read_attention(self, name: str, layer: int, **variant: Any) -> Block:
        attention = self.attention_of(layer)
        return SelfAttention(
            self.config, self.weights, name, layer, self.rotary, attention=attention
        )

    def attention_of(self, layer: int) -> Attention:
        return Attention(
            layer,
            scale=self.config.number("query_pre_attn_scalar", low=1e-6) ** -0.5,
            window=self.window(layer),
            softcap=self.config.number("attn_logit_softcapping", 0),
        )

    def read_mlp(self, layer_name: str, layer: int) -> Block:
        activation = self.config.activation("hidden_activation", "gelu_pytorch_tanh")
        return GatedMlp(self.config, self.weights, f"{layer_name}.mlp", activation=activation)

    def slides(self, layer: int) -> bool:
        return layer % 2 == 0

    def embed(self, ops: Ops) -> Tensor:
        return ops.scale(super().embed(ops), self.hidden_size**0.5)

    def logits(self, ops: Ops, hidden: Tensor) -> Tensor:
        logits = super().logits(ops, hidden)
        if cap := self.logit_cap:
            return ops.scale(ops.activate(ops.scale(logits, 1 / cap), "tanh"), cap)
        return logits


MODEL_TYPES = {"gemma2": Gemma2}
