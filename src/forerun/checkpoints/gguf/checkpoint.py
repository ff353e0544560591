"""Implements `Checkpoint` for GGUF, undoing what its converter does to names and values."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from gguf import LlamaFileType
from numpy.typing import NDArray

from forerun.checkpoints.gguf.config import ROTARY_TENSORS, config_of, sampling_defaults
from forerun.checkpoints.gguf.ggml_types import is_float, keeps_values, stored_tensor
from forerun.checkpoints.gguf.header import GgufModel, GgufTensor
from forerun.checkpoints.gguf.tokenizer import end_of_text_ids
from forerun.checkpoints.stored import StoredTensor
from forerun.checkpoints.weight_reader import WeightReader
from forerun.utils.log import logger

_FLOAT_NAMES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
# Names such as Q4_K_M, by their number.
_MIXTURES = {str(kind.value): kind.name.removeprefix("MOSTLY_") for kind in LlamaFileType}
_OUTER_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
}
_LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj",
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
_GEMMA_NAMES = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_OTHER_LAYER_NAMES = {
    "phi3": {"ffn_up": "mlp.gate_up_proj"},
    "gemma2": _GEMMA_NAMES,
    "gemma3_text": _GEMMA_NAMES,
    "mixtral": {
        "ffn_gate_inp": "block_sparse_moe.gate",
        "ffn_gate_exps": "block_sparse_moe.experts.{}.w1",
        "ffn_up_exps": "block_sparse_moe.experts.{}.w3",
        "ffn_down_exps": "block_sparse_moe.experts.{}.w2",
    },
}
# Ollama keeps a vision model in the same file. It is left unread.
_VISION_PREFIXES = ("v.", "mm.")
# Early files have a tensor for each expert, with its number before the suffix.
_NAME = re.compile(r"(?:blk\.(?P<layer>\d+)\.)?(?P<part>\w+)(?:\.(?P<expert>\d+))?\.(weight|bias)")


class GgufCheckpoint:
    method: str | None = "gguf"

    def __init__(self, model: GgufModel) -> None:
        self._model = model
        self.config: Mapping[str, Any] = config_of(model)
        self._tensors = {
            new_name: stored
            for name, tensor in model.tensors.items()
            if name not in ROTARY_TENSORS and not name.startswith(_VISION_PREFIXES)
            for new_name, stored in self._translate(name, tensor)
        }
        sizes = Counter[Any]()
        for name, tensor in model.tensors.items():
            sizes[tensor.type] += tensor.bytes if name.startswith("blk.") else 0
        usual = max(sizes, key=sizes.__getitem__)
        self.is_quantized = not all(map(is_float, sizes))
        mixture = _MIXTURES.get(str(model.metadata.values.get("general.file_type")), usual.name)
        self.stored_type: str = mixture if self.is_quantized else _FLOAT_NAMES[usual.name]
        if converted := [kind.name for kind in sizes if not keeps_values(kind)]:
            logger.warning(
                "The %s tensors of %s are converted to int8, which rounds them slightly and takes "
                "more memory than the file.",
                ", ".join(converted),
                model.metadata.name,
            )

    @property
    def files(self) -> list[Path]:
        return self._model.paths

    def generation_config(self) -> dict[str, Any]:
        metadata = self._model.metadata
        return {"eos_token_id": end_of_text_ids(metadata)} | sampling_defaults(metadata)

    def shapes(self) -> WeightReader:
        """Each tensor has a type of its own, so only the file itself gives the size."""
        return self.weights()

    def weights(self) -> WeightReader:
        return WeightReader(self._model.metadata.name, self._tensors)

    def _translate(self, name: str, tensor: GgufTensor) -> Iterator[tuple[str, StoredTensor]]:
        model_type = self.config["model_type"]
        match = _NAME.fullmatch(name)
        layer, part, expert, suffix = match.groups() if match else (None, "", None, "")
        names = _LAYER_NAMES | _OTHER_LAYER_NAMES.get(model_type, {}) if layer else _OUTER_NAMES
        module = names.get(f"{part}_exps" if expert else part)
        if module is None:  # it is then found to be unread
            yield re.sub(r"^blk\.", "model.layers.", name), stored_tensor(tensor)
            return
        name = f"model.layers.{layer}.{module}.{suffix}" if layer else f"{module}.{suffix}"

        if part.endswith("_exps") and len(tensor.shape) == 3:
            one = replace(tensor, shape=tensor.shape[1:])
            for index in range(min(tensor.shape[0], tensor.bytes)):
                start = one.start + index * one.bytes
                yield name.format(index), stored_tensor(replace(one, start=start))
        elif part in ("attn_q", "attn_k") and model_type in ("llama", "mixtral"):
            yield name, stored_tensor(tensor, self._halves_order(tensor.shape[0]))
        elif part.endswith("norm") and model_type.startswith("gemma"):
            gains = stored_tensor(tensor)
            yield name, StoredTensor(gains.shape, "float32", lambda: gains.read() - np.float32(1))
        else:
            yield name.format(expert), stored_tensor(tensor)

    def _halves_order(self, rows: int) -> NDArray[np.intp] | None:
        """GGUF's Llama rotates neighbouring rows of a head, and ours rotates its two halves."""
        head_dim = self.config["head_dim"]
        if rows % head_dim or head_dim % 2:  # the model refuses such shapes by name
            return None
        return np.arange(rows).reshape(-1, head_dim // 2, 2).swapaxes(1, 2).ravel()
