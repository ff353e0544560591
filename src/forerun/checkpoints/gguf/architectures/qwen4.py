"""GGUF files of Qwen4."""

import re
from functools import partial
from typing import Any, ClassVar

import numpy as np

from forerun.checkpoints.gguf.architectures.qwen3_5 import Qwen35Translation
from forerun.checkpoints.gguf.header import GgufTensor
from forerun.checkpoints.gguf.translation import NamedTensors, depthwise, less_one
from forerun.checkpoints.stored import StoredTensor
from forerun.utils.log import logger

_MIXER_NAMES = {"norm": "hc_norm", "down": "input_mix_weight_down", "up": "input_mix_weight_up"}
_HASH_CONSTANTS = {
    "ple.layer_multipliers": "layer_multipliers",
    "ple.head_offsets": "ngram_heads_offsets",
    "ple.head_vocab_sizes": "ngram_heads_vocab_sizes",
}
_USUAL_GROUP = 4
_FUSED = re.compile(r"blk\.(\d+)\.(hc_\w+)_down_inject\.weight")


class Qwen4Translation(Qwen35Translation):
    model_type = "qwen4_exp_text"
    keys: ClassVar[dict[str, str]] = Qwen35Translation.keys | {
        "hyper_connection.count": "hc_count",
        "hyper_connection.low_rank": "hc_lowrank",
        "attention.indexer.head_count": "indexer_n_heads",
        "attention.indexer.key_length": "indexer_head_dim",
        "attention.indexer.top_k": "indexer_budget",
        "ple.ngram_size": "ngram_size",
        "ple.heads_per_ngram": "heads_per_ngram",
        "ple.conv_kernel": "ple_conv_kernel_size",
        "ple.eos_token_id": "eos_token_id",
    }
    outer_names: ClassVar[dict[str, str]] = Qwen35Translation.outer_names | {
        f"output_hc_{part}": f"model.hyper_connection_mixer.{name}"
        for part, name in _MIXER_NAMES.items()
    }
    layer_names: ClassVar[dict[str, str]] = Qwen35Translation.layer_names | {
        **{
            f"hc_{block}_{part}": f"{module}_hyper_connection.{name}"
            for block, module in (("attn", "attn"), ("ffn", "mlp"))
            for part, name in (_MIXER_NAMES | {"inject": "block_inject_weight"}).items()
        },
        **{f"indexer.{part}_proj": f"self_attn.indexer.{part}_proj" for part in "qk"},
        **{f"indexer.{part}_norm": f"self_attn.indexer.{part}_layernorm" for part in "qk"},
        **{f"ple_norm_{part}": f"ple.norm_{part}" for part in ("key", "query", "conv")},
        "ple_key": "ple.key_proj",
        "ple_value": "ple.value_proj",
        "ple_conv1d": "ple.conv1d",
    }
    mtp_names: ClassVar[dict[str, str]] = Qwen35Translation.mtp_names | {
        f"nextn.hc_head_{part}": f"mtp.hyper_connection_mixer.{name}"
        for part, name in _MIXER_NAMES.items()
    }

    def read_config(self) -> dict[str, Any]:
        own = self.own
        own.ignore("ple.image_token_id", *_HASH_CONSTANTS)
        config = super().read_config() | {
            "indexer_compress_ratio": self._group_size(),
            "indexer_kv_heads": 1,
            "output_gate_type": "sigmoid",  # GGUF does not record it, and llama.cpp has no other
        }
        layers = own.items("ple.layers", int)
        if len(layers) > 1:  # the file has room for one table
            raise own.not_implemented("ple.layers", layers)
        if layers:
            heads = (own.size("ple.ngram_size") - 1) * own.size("ple.heads_per_ngram")
            config["ple_embed_dim"] = heads * own.size("embedding_length_per_layer_input")
        return config | {"ple_layer_ids": [layer + 1 for layer in layers]}

    def _group_size(self) -> int:
        ratios = set(self.by_layer("attention.compress_ratios")) - {0}
        if len(ratios) > 1:
            raise self.own.not_implemented("attention.compress_ratios", sorted(ratios))
        if not ratios:  # the converter writes zeros where transformers has renamed the layer types
            logger.warning(
                "%s does not say how many tokens its indexer groups, so the usual %d is taken.",
                self.own.name,
                _USUAL_GROUP,
            )
        return max(ratios, default=_USUAL_GROUP)

    def tensors(self) -> dict[str, StoredTensor]:
        tensors = super().tensors()
        for layer in self.own.items("ple.layers", int):
            module = f"{self.layer_prefix}{layer}.ple.ple_embedding"
            if table := tensors.pop("per_layer_token_embd.weight", None):
                tensors[f"{module}.ngram_embedding.weight"] = table
            for key, name in _HASH_CONSTANTS.items():
                values = [value % 2**64 for value in self.own.items(key, int)]
                read = partial(np.array(values, np.uint64).view, np.int64)
                tensors[f"{module}.{name}"] = StoredTensor((len(values),), "int64", read)
        return tensors

    def translate(self, name: str, tensor: GgufTensor) -> NamedTensors:
        if not (match := _FUSED.fullmatch(name)):
            return super().translate(name, tensor)
        layer, block = match.groups()
        widths = {
            f"{block}_down": self.own.size("hyper_connection.low_rank"),
            f"{block}_inject": self.own.size("hyper_connection.count"),
        }
        return self.translate_parts(layer, ".weight", tensor, widths)

    def restore(self, part: str, name: str, tensor: GgufTensor) -> NamedTensors:
        if part.startswith("ple_norm"):
            yield name, less_one(tensor)
        elif part == "ple_conv1d":
            yield name, depthwise(tensor)
        else:
            yield from super().restore(part, name, tensor)


ARCHITECTURES = {"qwen4exp": Qwen4Translation}
