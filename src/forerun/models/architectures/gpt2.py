"""GPT-2. It stores its matrices transposed."""

from functools import partial

from forerun.backends.ops import Attention, Norm, Ops, Tensor
from forerun.checkpoints.weight_reader import WeightReader
from forerun.models.blocks import (
    Block,
    PlainMlp,
    PreNormLayer,
    lm_head,
    token_embedding,
    whole_width_kv_shape,
)
from forerun.models.model import ModelConfig

_ALIASES = {
    "n_embd": "hidden_size",
    "n_positions": "max_position_embeddings",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
}


class Gpt2:
    """The GPT-2 architecture, with learned positions and LayerNorm."""

    def __init__(self, config: ModelConfig, weights: WeightReader) -> None:
        config.allow_only("rope_scaling")
        weights.wrap("transformer.", "wte.", "wpe.", "h.", "ln_f.")
        # transformers also takes the sizes under the names that other families use.
        for own, alias in _ALIASES.items():
            if alias in config.values and config.values.get(own) in (None, config.values[alias]):
                config = config.with_values(**{own: config.raw(alias)})
        self.config, self.weights = config, weights
        self.vocab_size = config.size("vocab_size", 50257)
        self.hidden_size = width = config.size("n_embd", 768)
        self.max_length = config.size("n_positions", 1024)
        layers, heads = config.size("n_layer", 12), config.size("n_head", 12)
        self.kv_shape = whole_width_kv_shape(config, layers, heads, width)

        self.embedding = token_embedding(
            config, weights, "transformer.wte", (self.vocab_size, width), tied=True
        )
        self.positions = weights.table("transformer.wpe", self.max_length, width)
        self.layers = [
            self.read_layer(f"transformer.h.{layer}", layer)
            for layer in range(self.kv_shape.layers)
        ]
        self.norm = self.read_norm("transformer.ln_f")
        self.head = lm_head(config, weights, self.embedding, tied=True)

    def read_norm(self, name: str) -> Norm:
        epsilon = self.config.number("layer_norm_epsilon", 1e-5)
        return self.weights.layer_norm(name, self.hidden_size, epsilon)

    def read_layer(self, name: str, layer: int) -> Block:
        config, width = self.config, self.hidden_size
        linear = partial(self.weights.linear, bias=True, transposed=True)
        inputs = linear(f"{name}.attn.c_attn", 3 * width, width)
        output = linear(f"{name}.attn.c_proj", width, width)
        for mask in ("bias", "masked_bias"):
            self.weights.ignore(f"{name}.attn.{mask}")
        scale = self.kv_shape.head_dim**-0.5 if config.flag("scale_attn_weights", True) else 1.0
        if config.flag("scale_attn_by_inverse_layer_idx", False):
            scale /= layer + 1

        def attend(ops: Ops, x: Tensor) -> Tensor:
            queries, keys, values = ops.split(ops.linear(x, inputs), width, width, width)
            return ops.linear(ops.attend(queries, keys, values, Attention(layer, scale)), output)

        inner = config.size("n_inner", 4 * width)
        mlp = PlainMlp(
            linear(f"{name}.mlp.c_fc", inner, width),
            linear(f"{name}.mlp.c_proj", width, inner),
            config.activation("activation_function", "gelu_new"),
        )
        return PreNormLayer(
            self.read_norm(f"{name}.ln_1"), attend, self.read_norm(f"{name}.ln_2"), mlp
        )

    def embed(self, ops: Ops) -> Tensor:
        return ops.add(ops.embed(self.embedding), ops.embed_positions(self.positions))

    def finish(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.norm(x, self.norm)

    def logits(self, ops: Ops, hidden: Tensor) -> Tensor:
        return ops.linear(hidden, self.head)


MODEL_TYPES = {"gpt2": Gpt2}
