"""The Llama family."""

from forerun.backends.backend import KvShape
from forerun.backends.ops import Attention, Linear, Ops, Rotary, Tensor
from forerun.checkpoints.reader import WeightReader
from forerun.errors import ModelError
from forerun.models.model import ModelConfig
from forerun.models.rotary import rotary_from


def kv_shape_from(config: ModelConfig) -> KvShape:
    heads = config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise ModelError(f"{config.name} has {heads} heads, no multiple of {kv_heads} KV heads.")
    head_dim = config.size("head_dim", config.size("hidden_size") // heads)
    return KvShape(config.size("num_hidden_layers"), kv_heads, head_dim)


class SelfAttention:
    def __init__(
        self, config: ModelConfig, weights: WeightReader, name: str, layer: int, rotary: Rotary
    ) -> None:
        hidden = config.size("hidden_size")
        shape = kv_shape_from(config)
        query_width = config.size("num_attention_heads") * shape.head_dim
        key_width = shape.heads * shape.head_dim
        bias = config.flag("attention_bias", False)
        self.query = weights.linear(f"{name}.q_proj", query_width, hidden, bias)
        self.key = weights.linear(f"{name}.k_proj", key_width, hidden, bias)
        self.value = weights.linear(f"{name}.v_proj", key_width, hidden, bias)
        self.output = weights.linear(f"{name}.o_proj", hidden, query_width, bias)
        weights.ignore(f"{name}.rotary_emb.inv_freq")
        self.rotary = rotary
        self.attention = Attention(layer, scale=shape.head_dim**-0.5)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        queries, keys, values = ops.linears(x, self.query, self.key, self.value)
        queries = ops.rotate(queries, self.rotary)
        keys = ops.rotate(keys, self.rotary)
        return ops.linear(ops.attend(queries, keys, values, self.attention), self.output)


class GatedMlp:
    def __init__(self, config: ModelConfig, weights: WeightReader, name: str) -> None:
        hidden, inner = config.size("hidden_size"), config.size("intermediate_size")
        bias = config.flag("mlp_bias", False)
        self.gate = weights.linear(f"{name}.gate_proj", inner, hidden, bias)
        self.up = weights.linear(f"{name}.up_proj", inner, hidden, bias)
        self.down = weights.linear(f"{name}.down_proj", hidden, inner, bias)
        self.activation = config.activation("hidden_act", "silu")

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        gates, inner = ops.linears(x, self.gate, self.up)
        return ops.linear(ops.gate(gates, inner, self.activation), self.down)


class LlamaLayer:
    def __init__(
        self, config: ModelConfig, weights: WeightReader, layer: int, rotary: Rotary
    ) -> None:
        name = f"model.layers.{layer}"
        hidden, epsilon = config.size("hidden_size"), config.number("rms_norm_eps", 1e-6)
        self.attention_norm = weights.rms_norm(f"{name}.input_layernorm", hidden, epsilon)
        self.attention = SelfAttention(config, weights, f"{name}.self_attn", layer, rotary)
        self.mlp_norm = weights.rms_norm(f"{name}.post_attention_layernorm", hidden, epsilon)
        self.mlp = GatedMlp(config, weights, f"{name}.mlp")

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        x = ops.add(x, self.attention(ops, ops.norm(x, self.attention_norm)))
        return ops.add(x, self.mlp(ops, ops.norm(x, self.mlp_norm)))


class Llama:
    def __init__(self, config: ModelConfig, weights: WeightReader) -> None:
        self.vocab_size = config.size("vocab_size")
        self.hidden_size = config.size("hidden_size")
        self.max_length = config.size("max_position_embeddings", 2048)
        self.kv_shape = kv_shape_from(config)

        table = self.vocab_size, self.hidden_size
        self.embedding = weights.matrix("model.embed_tokens", *table, sensitive=True)
        rotary = rotary_from(config, self.kv_shape.head_dim)
        self.layers = [
            LlamaLayer(config, weights, layer, rotary) for layer in range(self.kv_shape.layers)
        ]
        epsilon = config.number("rms_norm_eps", 1e-6)
        self.norm = weights.rms_norm("model.norm", self.hidden_size, epsilon)
        if config.flag("tie_word_embeddings", False):
            weights.ignore("lm_head.weight")
            self.head = Linear(self.embedding)
        else:
            self.head = Linear(weights.matrix("lm_head", *table, sensitive=True))

    def embed(self, ops: Ops) -> Tensor:
        return ops.embed(self.embedding)

    def finish(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.norm(x, self.norm)

    def logits(self, ops: Ops, hidden: Tensor) -> Tensor:
        return ops.linear(hidden, self.head)
