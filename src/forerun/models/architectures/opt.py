"""OPT. Its 350M model normalizes after each block, and projects its narrower embeddings."""

import numpy as np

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

_EPSILON = 1e-5
_UNUSED_POSITIONS = 2  # rows at the start of the table


class PostNormLayer(PreNormLayer):
    """A decoder layer that normalizes after each residual sum."""

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        x = ops.norm(ops.add(x, self.attention(ops, x)), self.attention_norm)
        return ops.norm(ops.add(x, self.mlp(ops, x)), self.mlp_norm)


class Opt:
    """The OPT architecture, with learned positions and LayerNorm."""

    def __init__(self, config: ModelConfig, weights: WeightReader) -> None:
        config.allow_only("rope_scaling")
        weights.wrap("model.", "decoder.")
        self.config, self.weights = config, weights
        self.width = config.size("hidden_size")
        self.vocab_size = config.size("vocab_size")
        self.hidden_size = config.size("word_embed_proj_dim", self.width)
        self.max_length = config.size("max_position_embeddings", 2048)
        layers, heads = config.size("num_hidden_layers"), config.size("num_attention_heads")
        self.kv_shape = whole_width_kv_shape(config, layers, heads, self.width)
        self.norms_first = config.flag("do_layer_norm_before", True)

        name = "model.decoder"
        tokens = self.vocab_size, self.hidden_size
        positions = self.max_length + _UNUSED_POSITIONS, self.width
        self.embedding = token_embedding(config, weights, f"{name}.embed_tokens", tokens, tied=True)
        self.positions = weights.table(f"{name}.embed_positions", *positions)
        self.widen = self.narrow = self.norm = None
        if self.hidden_size != self.width:
            self.widen = weights.linear(f"{name}.project_in", self.width, self.hidden_size)
            self.narrow = weights.linear(f"{name}.project_out", self.hidden_size, self.width)
        self.layers = [
            self.read_layer(f"{name}.layers.{layer}", layer)
            for layer in range(self.kv_shape.layers)
        ]
        if self.norms_first and not config.flag("_remove_final_layer_norm", False):
            self.norm = self.read_norm(f"{name}.final_layer_norm")
        self.head = lm_head(config, weights, self.embedding, tied=True)

    def read_norm(self, name: str) -> Norm:
        if self.config.flag("layer_norm_elementwise_affine", True):
            return self.weights.layer_norm(name, self.width, _EPSILON)
        return Norm(np.ones(self.width, np.float32), _EPSILON, centred=True)

    def read_layer(self, name: str, layer: int) -> Block:
        weights, width, inner = self.weights, self.width, self.config.size("ffn_dim")
        bias = self.config.flag("enable_bias", True)
        *inputs, output = (
            weights.linear(f"{name}.self_attn.{part}_proj", width, width, bias)
            for part in ("q", "k", "v", "out")
        )
        attention = Attention(layer, scale=self.kv_shape.head_dim**-0.5)

        def attend(ops: Ops, x: Tensor) -> Tensor:
            queries, keys, values = ops.linears(x, *inputs)
            return ops.linear(ops.attend(queries, keys, values, attention), output)

        mlp = PlainMlp(
            weights.linear(f"{name}.fc1", inner, width, bias),
            weights.linear(f"{name}.fc2", width, inner, bias),
            self.config.activation("activation_function", "relu"),
        )
        return (PreNormLayer if self.norms_first else PostNormLayer)(
            self.read_norm(f"{name}.self_attn_layer_norm"),
            attend,
            self.read_norm(f"{name}.final_layer_norm"),
            mlp,
        )

    def embed(self, ops: Ops) -> Tensor:
        x = ops.embed(self.embedding)
        x = ops.linear(x, self.widen) if self.widen else x
        return ops.add(x, ops.embed_positions(self.positions, _UNUSED_POSITIONS))

    def finish(self, ops: Ops, x: Tensor) -> Tensor:
        x = ops.norm(x, self.norm) if self.norm else x
        return ops.linear(x, self.narrow) if self.narrow else x

    def logits(self, ops: Ops, hidden: Tensor) -> Tensor:
        return ops.linear(hidden, self.head)


MODEL_TYPES = {"opt": Opt}
