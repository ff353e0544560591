"""Llama 1 to 3. Its relatives override the methods that read each part."""

from typing import Any, ClassVar

from forerun.backends.ops import Attention, Norm, Ops, Tensor
from forerun.checkpoints.weight_reader import WeightReader
from forerun.models.blocks import (
    Block,
    GatedMlp,
    PreNormLayer,
    SelfAttention,
    kv_shape_from,
    lm_head,
    token_embedding,
    window_of,
)
from forerun.models.model import ModelConfig
from forerun.models.rotary import context_length, rotary_from


class Llama:
    """The Llama architecture, and the base class of its relatives."""

    # For keys that a config leaves out.
    defaults: ClassVar[dict[str, Any]] = {}
    # Keys that the family's configs hold, and that do not always bear on its maths.
    idle_keys: ClassVar[tuple[str, ...]] = ()
    # Settings that only some relatives have in transformers, and that the others refuse.
    has_layer_types: ClassVar[bool] = False
    has_partial_rotation: ClassVar[bool] = False
    final_norm: ClassVar[str] = "model.norm"

    def __init__(self, config: ModelConfig, weights: WeightReader) -> None:
        self.config = config = config.with_defaults(**self.defaults)
        self.weights = weights
        config.ignore(*self.idle_keys)
        weights.wrap(
            "model.", "embed_tokens.", "layers.", self.final_norm.removeprefix("model.") + "."
        )
        self.vocab_size = config.size("vocab_size")
        self.hidden_size = config.size("hidden_size")
        self.max_length = context_length(config)
        self.kv_shape = kv_shape_from(config)
        self.rotary = rotary_from(config, self.kv_shape.head_dim)
        share = 2 * len(self.rotary.frequencies) / self.kv_shape.head_dim
        if share < 1 and not self.has_partial_rotation:
            raise config.not_implemented("partial_rotary_factor", share)

        table = self.vocab_size, self.hidden_size
        self.embedding = token_embedding(config, weights, "model.embed_tokens", table, tied=False)
        # In SmolLM2 of three sizes, these two made 10 to 23% of int4's error. With few layers they
        # would also be much of the bytes.
        if (last := self.kv_shape.layers - 1) >= 15:
            weights.mark_sensitive(
                f"model.layers.{last - 1}.mlp.up_proj", f"model.layers.{last}.mlp.down_proj"
            )
        self.layers = [
            self.read_layer(f"model.layers.{layer}", layer) for layer in range(self.kv_shape.layers)
        ]
        self.read_final_norm()
        self.head = lm_head(config, weights, self.embedding, tied=False)

    def read_layer(self, name: str, layer: int) -> Block:
        return PreNormLayer(
            self.read_norm(f"{name}.input_layernorm", self.hidden_size),
            self.read_attention(f"{name}.self_attn", layer),
            self.read_norm(f"{name}.post_attention_layernorm", self.hidden_size),
            self.read_mlp(name, layer),
        )

    def read_final_norm(self) -> None:
        self.norm = self.read_norm(self.final_norm, self.hidden_size)

    def read_norm(self, name: str, size: int) -> Norm:
        return self.weights.rms_norm(name, size, self.config.number("rms_norm_eps", 1e-6))

    def read_attention(self, name: str, layer: int, **variant: Any) -> Block:
        attention = Attention(layer, self.kv_shape.head_dim**-0.5, self.window(layer))
        return SelfAttention(
            self.config, self.weights, name, layer, self.rotary, attention=attention, **variant
        )

    def read_mlp(self, layer_name: str, layer: int) -> Block:
        return GatedMlp(self.config, self.weights, f"{layer_name}.mlp")

    def window(self, layer: int) -> int:
        """The layer's sliding window, or 0."""
        window = window_of(self.config, layer, self.slides(layer))
        if not self.has_layer_types:
            usual = window_of(self.config.with_values(layer_types=None), layer, self.slides(layer))
            if window != usual:
                raise self.config.not_implemented("layer_types", self.config.raw("layer_types"))
        return window

    def slides(self, layer: int) -> bool:
        """Whether the layer attends only within the config's sliding_window."""
        return False

    def embed(self, ops: Ops) -> Tensor:
        return ops.embed(self.embedding)

    def finish(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.norm(x, self.norm)

    def logits(self, ops: Ops, hidden: Tensor) -> Tensor:
        return ops.linear(hidden, self.head)


MODEL_TYPES = {"llama": Llama}
