"""Qwen4: Qwen3.5 with several residual streams, sparse attention and an n-gram embedding."""

from dataclasses import replace
from functools import reduce
from typing import Any, ClassVar

import numpy as np

from forerun.backends.ops import Convolution, Linear, Norm, Ops, Tensor
from forerun.checkpoints.weight_reader import WeightReader
from forerun.errors import ModelError
from forerun.models.architectures.qwen3_5 import Qwen35, SharedExpertMlp
from forerun.models.blocks import Block, convolution_taps, layer_types
from forerun.models.delta_net import GatedDeltaNet
from forerun.models.model import ModelConfig
from forerun.models.multimodal import text_model
from forerun.models.ngram_embedding import read_ngram_table
from forerun.models.sparse_attention import IndexedAttention


class Qwen4(Qwen35):
    defaults: ClassVar[dict[str, Any]] = Qwen35.defaults | {
        "num_key_value_heads": 2,
        "partial_rotary_factor": 1.0,
    }
    # Settings of the n-grams, which a model may lack. Its tensors show what the last five decide.
    idle_keys = (
        *Qwen35.idle_keys,
        *("ngram_size", "heads_per_ngram", "ple_embed_dim", "ple_conv_kernel_size"),
        *("ngram_vocab_size_base", "make_ngram_vocab_size_divisible_by"),
        *("seed", "split_ngram_parts", "number_of_conv_states"),
    )
    final_norm = "model.hyper_connection_mixer"

    def __init__(self, config: ModelConfig, weights: WeightReader) -> None:
        self.streams = config.size("hc_count", 4, low=2, high=64)
        self.width = self.streams * config.size("hidden_size")  # of the streams, side by side
        self.ngram_layers = {number - 1 for number in config.items("ple_layer_ids", int)}
        super().__init__(config, weights)
        if not self.ngram_layers <= set(range(len(self.layers))):
            raise ModelError(f"The ple_layer_ids of {config.name} must count layers from 1.")

    def read_layer(self, name: str, layer: int) -> Block:
        steps: list[Block] = [
            HyperConnection(self, f"{name}.attn_hyper_connection", self.read_mixer(name, layer)),
            HyperConnection(self, f"{name}.mlp_hyper_connection", self.read_mlp(name, layer)),
        ]
        if layer in self.ngram_layers:
            steps.insert(0, NgramInjection(self, f"{name}.ple", layer))
        return lambda ops, x: reduce(lambda x, step: step(ops, x), steps, x)

    def read_mixer(self, layer_name: str, layer: int) -> Block:
        config, weights = self.config, self.weights
        if self.attends(layer):
            name = f"{layer_name}.self_attn"
            return IndexedAttention(config, weights, name, layer, self.rotary, self.read_norm)
        is_sigmoid = config.choice("output_gate_type", "silu", ("silu", "sigmoid")) == "sigmoid"
        name = f"{layer_name}.linear_attn"
        return GatedDeltaNet(
            config, weights, name, layer, False, "sigmoid" if is_sigmoid else "silu"
        )

    def read_final_norm(self) -> None:
        self.mixer = StreamMixer(self, self.final_norm)

    def read_stream_norm(self, name: str, scale: float = 1.0) -> Norm:
        """A norm of each stream. Its result is multiplied by `scale`."""
        norm = self.read_norm(name, self.width)
        return replace(norm, gain=norm.gain * np.float32(scale), group=self.hidden_size)

    def attends(self, layer: int) -> bool:
        known = "linear_attention", "indexed_attention", "full_attention"  # the last two are one
        kinds = layer_types(self.config, *known)
        return kinds[layer] != "linear_attention" if kinds else super().attends(layer)

    def to_streams(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.concatenate(*[x] * self.streams)

    def embed(self, ops: Ops) -> Tensor:
        return self.to_streams(ops, super().embed(ops))

    def finish(self, ops: Ops, x: Tensor) -> Tensor:
        return self.mixer.mix(ops, x)[0]


class Qwen4Moe(Qwen4):
    defaults: ClassVar[dict[str, Any]] = Qwen4.defaults | {"num_experts_per_tok": 10}

    def read_mlp(self, layer_name: str, layer: int) -> Block:
        renormalize = self.config.flag("norm_topk_prob", True)
        return SharedExpertMlp(self.config, self.weights, f"{layer_name}.mlp", renormalize)


class StreamMixer:
    """The gated mean of the normalized streams."""

    def __init__(self, model: Qwen4, name: str) -> None:
        rank, weights = model.config.size("hc_lowrank", 320), model.weights
        self.widths = [model.hidden_size] * model.streams
        # Everything that reads the norm divides by the count of streams, so the gains do it.
        self.norm = model.read_stream_norm(f"{name}.hc_norm", 1 / model.streams)
        down, up = f"{name}.input_mix_weight_down", f"{name}.input_mix_weight_up"
        weights.mark_sensitive(down, up)
        self.down = weights.linear(down, rank, model.width)
        self.up = weights.linear(up, model.width, rank)

    def mix(self, ops: Ops, x: Tensor, *layers: Linear) -> list[Tensor]:
        """The mean, and then what further layers make of the normalized streams."""
        x = ops.norm(x, self.norm)
        narrow, *others = ops.linears(x, self.down, *layers)
        x = ops.gate(ops.linear(ops.activate(narrow, "silu"), self.up), x, "sigmoid")
        return [reduce(ops.add, ops.split(x, *self.widths)), *others]


class HyperConnection:
    """Runs a block on the streams' mean, and adds its result to each with a gate from 0 to 2."""

    def __init__(self, model: Qwen4, name: str, block: Block) -> None:
        self.block, self.to_streams = block, model.to_streams
        self.mixer = StreamMixer(model, name)
        shape = model.streams, model.width
        self.gates = Linear(model.weights.table(f"{name}.block_inject_weight", *shape))

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        mean, gates = self.mixer.mix(ops, x, self.gates)
        results = self.to_streams(ops, ops.scale(self.block(ops, mean), 2.0))
        return ops.add(x, ops.gate(gates, results, "sigmoid"))


class NgramInjection:
    """Adds the n-grams' value to each stream as far as their key agrees with it, and a dilated
    convolution of that."""

    def __init__(self, model: Qwen4, name: str, layer: int) -> None:
        config, weights, width = model.config, model.weights, model.width
        self.streams, self.to_streams = model.streams, model.to_streams
        # The layer's own number names its DeltaNet's states.
        history, convolution = (layer + step * model.kv_shape.layers for step in (1, 2))
        self.table = read_ngram_table(config, weights, f"{name}.ple_embedding", history)
        outputs = {f"{name}.key_proj": width, f"{name}.value_proj": model.hidden_size}
        self.inputs = weights.linears(outputs, self.table.width, bias=False)
        self.key_norm = model.read_stream_norm(f"{name}.norm_key", model.hidden_size**-0.5)
        self.query_norm = model.read_stream_norm(f"{name}.norm_query")
        self.value_norm = model.read_stream_norm(f"{name}.norm_conv")

        length, dilation = config.size("ple_conv_kernel_size", 4, high=8), self.table.size
        taps = np.zeros(((length - 1) * dilation + 1, width), np.float32)
        taps[::dilation] = convolution_taps(weights, f"{name}.conv1d", width, length)
        self.convolution = Convolution(convolution, taps, None, "silu")

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        keys, value = ops.linears(ops.embed_ngrams(self.table), *self.inputs)
        scores = ops.dots(ops.norm(keys, self.key_norm), ops.norm(x, self.query_norm), self.streams)
        values = ops.gate(ops.signed_sqrt(scores), self.to_streams(ops, value), "sigmoid")
        convolved = ops.convolve(ops.norm(values, self.value_norm), self.convolution)
        return ops.add(x, ops.add(values, convolved))


MODEL_TYPES = {
    "qwen4": text_model(Qwen4),
    "qwen4_text": Qwen4,
    **dict.fromkeys(("qwen4_moe", "qwen4_exp"), text_model(Qwen4Moe)),
    **dict.fromkeys(("qwen4_moe_text", "qwen4_exp_text"), Qwen4Moe),
}
