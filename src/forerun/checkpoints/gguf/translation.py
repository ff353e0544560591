"""Undoes what llama.cpp's converter does to a model's settings, names and values."""

import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import accumulate
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from forerun.checkpoints.gguf.ggml_types import stored_tensor
from forerun.checkpoints.gguf.header import GgufModel, GgufTensor
from forerun.checkpoints.gguf.settings import ROTARY_TENSORS, rotary_scaling
from forerun.checkpoints.stored import StoredTensor, damaged
from forerun.errors import ModelError

NamedTensors = Iterator[tuple[str, StoredTensor]]

# For `Translation.keys`, of architectures that route to experts as DeepSeek-V3 does.
SIGMOID_ROUTING_KEYS = {
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
}
# The starts of keys that do not bear on the text model's states.
_IGNORED_KEYS = ("pooling_type", "vision.", "mm.")
# Ollama keeps vision and audio models in the same file. They are left unread.
_TOWERS = ("v.", "a.", "mm.")
# Of the model's own tables.
_MTP_COPIES = ("nextn.embed_tokens", "nextn.shared_head_head")
# Early files have a tensor for each expert, with its number before the suffix.
_NAME = re.compile(
    r"(?:blk\.(?P<layer>\d{1,9})\.)?(?P<part>[\w.]+?)(?:\.(?P<expert>\d+))?(\.weight|\.bias)?"
)


class Translation:
    """A GGUF file as the checkpoint that it was converted from. This class has what architectures
    share, and each one's subclass adds to the tables and overrides `read_config` and `restore`."""

    model_type: ClassVar[str]
    # From the architecture's metadata to config.json. A key that nothing reads is refused.
    keys: ClassVar[dict[str, str]] = {
        "vocab_size": "vocab_size",
        "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "attention.head_count": "num_attention_heads",
        "attention.layer_norm_rms_epsilon": "rms_norm_eps",
        "attention.sliding_window": "sliding_window",
        "attn_logit_softcapping": "attn_logit_softcapping",
        "final_logit_softcapping": "final_logit_softcapping",
        "expert_count": "num_local_experts",
        "expert_used_count": "num_experts_per_tok",
        "expert_feed_forward_length": "moe_intermediate_size",
        "rope.freq_base_swa": "rope_local_base_freq",
    }
    # From a tensor's part to its module, which takes the same suffix. An entry with the suffix,
    # such as "ssm_dt.bias", comes first and gives the whole name. {} stands for an expert's number.
    outer_names: ClassVar[dict[str, str]] = {
        "token_embd": "model.embed_tokens",
        "output_norm": "model.norm",
        "output": "lm_head",
    }
    layer_prefix: ClassVar[str] = "model.layers."
    layer_names: ClassVar[dict[str, str]] = {
        "attn_norm": "input_layernorm",
        "attn_q": "self_attn.q_proj",
        "attn_k": "self_attn.k_proj",
        "attn_v": "self_attn.v_proj",
        "attn_output": "self_attn.o_proj",
        "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm",
        "ffn_norm": "post_attention_layernorm",
        "ffn_gate": "mlp.gate_proj",
        "ffn_up": "mlp.up_proj",
        "ffn_down": "mlp.down_proj",
        "ffn_gate_inp": "mlp.gate",
        "ffn_gate_exps": "mlp.experts.{}.gate_proj",
        "ffn_up_exps": "mlp.experts.{}.up_proj",
        "ffn_down_exps": "mlp.experts.{}.down_proj",
    }
    # The parts that only an MTP layer has, by the names of Qwen's checkpoints.
    mtp_names: ClassVar[dict[str, str]] = {
        "nextn.enorm": "mtp.pre_fc_norm_embedding",
        "nextn.hnorm": "mtp.pre_fc_norm_hidden",
        "nextn.eh_proj": "mtp.fc",
        "nextn.shared_head_norm": "mtp.norm",
    }
    # The converter moved the two halves of each query and key head into neighbouring rows.
    pairs_rotary_rows: ClassVar[bool] = False

    def __init__(self, model: GgufModel, architecture: str) -> None:
        self.model = model
        self.own = own = model.metadata.under(f"{architecture}.")
        # The last blocks may be layers that predict further tokens, which only a drafter runs.
        self.layers = own.size("block_count") - own.size("nextn_predict_layers", 0, low=0)

    @cached_property
    def config(self) -> dict[str, Any]:
        config = self.read_config()
        for (key,) in self.own.unread():
            if not key.startswith(_IGNORED_KEYS):
                self.own.allow_only(key, key == "attention.causal")
        return config

    def read_config(self) -> dict[str, Any]:
        own, tensors = self.own, self.model.tensors
        if "token_embd.weight" not in tensors:
            raise ModelError(
                f"{own.name} has no token_embd.weight; use the GGUF file of a whole model."
            )
        config = {name: own.raw(key) for key, name in self.keys.items() if key in own.values}
        config |= {
            "model_type": self.model_type,
            "num_hidden_layers": self.layers,
            "vocab_size": tensors["token_embd.weight"].shape[0],
            "tie_word_embeddings": "output.weight" not in tensors,
            "rope_theta": own.number("rope.freq_base", 10000.0),
        }
        config |= {"attention_bias": True} if self.has("attn_output.bias") else {}
        config |= {"mlp_bias": True} if self.has("ffn_down.bias") else {}
        if not config.get("num_local_experts"):  # dense models may count no experts
            config.pop("num_local_experts", None)
            config.pop("num_experts_per_tok", None)
        pattern = own.raw("attention.sliding_window_pattern")
        if isinstance(pattern, list):
            config["layer_types"] = [f"{'sliding' if on else 'full'}_attention" for on in pattern]
        elif pattern:
            config["sliding_window_pattern"] = pattern
        return config | self.read_heads() | rotary_scaling(self.model, own)

    def read_heads(self) -> dict[str, Any]:
        """The count and size of the KV heads, and how much of a head rotates."""
        own, heads = self.own, self.own.size("attention.head_count")
        head_dim = own.size("attention.key_length", own.size("embedding_length") // heads)
        own.allow_only("attention.value_length", head_dim)
        counts = set(self.by_layer("attention.head_count_kv", heads)) - {0}  # 0: no attention
        if len(counts) != 1:
            raise own.not_implemented("attention.head_count_kv", sorted(counts))
        return {
            "head_dim": head_dim,
            "num_key_value_heads": counts.pop(),
            "partial_rotary_factor": own.size("rope.dimension_count", head_dim) / head_dim,
        }

    def by_layer(self, key: str, default: int | None = None) -> list[int]:
        """A number for each layer. The metadata has a list of them, or one for all."""
        if isinstance(self.own.values.get(key), list):
            return self.own.items(key, int)[: self.layers]
        return [self.own.size(key, default, low=0)] * self.layers

    def has(self, name: str) -> bool:
        """Whether some layer has this tensor."""
        return any(stored.split(".", 2)[-1] == name for stored in self.model.tensors)

    def tensors(self) -> dict[str, StoredTensor]:
        """The model's tensors, by the names that transformers gives them."""
        mtp_blocks = range(self.layers, self.own.size("block_count"))
        return {
            new_name: stored
            for name, tensor in self.model.tensors.items()
            if name not in ROTARY_TENSORS and not name.startswith(_TOWERS)
            if _block_of(name) not in mtp_blocks
            for new_name, stored in self.translate(name, tensor)
        }

    def mtp_tensors(self) -> dict[str, StoredTensor]:
        """The tensors of the first MTP layer, under "mtp."."""
        found: dict[str, StoredTensor] = {}
        block, layer = f"blk.{self.layers}.", f"{self.layer_prefix}{self.layers}."
        for name, tensor in self.model.tensors.items():
            part = name.removeprefix(block).removesuffix(".weight")
            if not name.startswith(block) or part in _MTP_COPIES:
                continue
            if part in self.mtp_names:
                found.update(self.restore(part, f"{self.mtp_names[part]}.weight", tensor))
                continue
            for new_name, stored in self.translate(name, tensor):
                found[self.mtp_layer_of(part) + new_name.removeprefix(layer)] = stored
        return found

    def mtp_layer_of(self, part: str) -> str:
        """The prefix for a part that an MTP layer has in common with the model's own."""
        return "mtp.layers.0."

    def translate(self, name: str, tensor: GgufTensor) -> NamedTensors:
        match = _NAME.fullmatch(name)
        layer, part, expert, suffix = match.groups("") if match else ("", "", "", "")
        names = self.layer_names if layer else self.outer_names
        prefix = f"{self.layer_prefix}{layer}." if layer else ""
        part += "_exps" if expert else ""
        if part == "ffn_gate_up_exps" and part not in names and len(tensor.shape) == 3:
            half = tensor.shape[1] // 2
            for index, both in enumerate(tensor.unstacked()):
                widths = {f"ffn_gate.{index}": half, f"ffn_up.{index}": half}
                yield from self.translate_parts(layer, suffix, both, widths)
        elif part == "attn_qkv" and part not in names:
            yield from self.translate_qkv(layer, suffix, tensor)
        elif new_name := names.get(part + suffix) or (part in names and names[part] + suffix):
            members = [(expert, tensor)]
            if "{}" in new_name and not expert and len(tensor.shape) > 1:
                members = [(str(index), one) for index, one in enumerate(tensor.unstacked())]
            for number, member in members:
                yield from self.restore(part, prefix + new_name.format(number), member)
        else:  # it is then found to be unread
            yield re.sub(r"^blk\.", self.layer_prefix, name), stored_tensor(tensor)

    def translate_parts(
        self, layer: str, suffix: str, fused: GgufTensor, widths: Mapping[str, int]
    ) -> NamedTensors:
        """For a tensor in which the converter has joined these parts' rows."""
        if sum(widths.values()) != fused.shape[0] or min(widths.values()) < 1:
            raise damaged(fused.path, f"{' and '.join(widths)} of layer {layer} have odd sizes")
        for (part, width), end in zip(widths.items(), accumulate(widths.values()), strict=True):
            yield from self.translate(f"blk.{layer}.{part}{suffix}", fused.part(end - width, width))

    def translate_qkv(self, layer: str, suffix: str, fused: GgufTensor) -> NamedTensors:
        width = self.config["num_key_value_heads"] * self.config["head_dim"]
        widths = {"attn_q": fused.shape[0] - 2 * width, "attn_k": width, "attn_v": width}
        return self.translate_parts(layer, suffix, fused, widths)

    def restore(self, part: str, name: str, tensor: GgufTensor) -> NamedTensors:
        """The original's tensors for one of the file's, such as the part `attn_q` of a layer.
        `name` is what the tables make of it."""
        is_paired = self.pairs_rotary_rows and part in ("attn_q", "attn_k")
        yield name, stored_tensor(tensor, self._halves_order(tensor) if is_paired else None)

    def _halves_order(self, tensor: GgufTensor) -> NDArray[np.intp] | None:
        rows, head_dim = tensor.shape[0], self.config["head_dim"]
        if rows % head_dim or head_dim % 2:  # the model refuses such shapes by name
            return None
        return np.arange(rows).reshape(-1, head_dim // 2, 2).swapaxes(1, 2).ravel()


def _block_of(name: str) -> int:
    """The number of a tensor's layer, or -1."""
    match = _NAME.fullmatch(name)
    return int(match["layer"] or -1) if match else -1


def less_one(tensor: GgufTensor) -> StoredTensor:
    """The gains of a norm that multiplies by 1 + w, to which the converter has added the 1."""
    return stored_tensor(tensor).mapped(lambda gains: gains - np.float32(1))


def log_rates(tensor: GgufTensor) -> StoredTensor:
    """A recurrence's A_log, which the converter has turned into -exp(A_log)."""
    tiniest = np.finfo(np.float32).tiny
    return stored_tensor(tensor).mapped(lambda rates: np.log(np.maximum(-rates, tiniest)))


def depthwise(tensor: GgufTensor) -> StoredTensor:
    """A convolution's [width, taps], with the axis that Conv1d has between them."""
    return stored_tensor(tensor).reshaped(*tensor.shape[:-1], 1, tensor.shape[-1])
