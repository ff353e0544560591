"""GGUF files of Gemma 2 and 3."""

from typing import Any, ClassVar

from forerun.checkpoints.gguf.header import GgufTensor
from forerun.checkpoints.gguf.translation import NamedTensors, Translation, less_one


class Gemma2Translation(Translation):
    """Gemma 2's GGUF files, whose norms are stored with 1 added."""

    model_type = "gemma2"
    layer_names: ClassVar[dict[str, str]] = Translation.layer_names | {
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    }
    # GGUF does not record that the 27B model scales its queries otherwise. This is its depth.
    large_depth = 46

    def read_config(self) -> dict[str, Any]:
        config = super().read_config()
        width = self.own.size("embedding_length") / self.own.size("attention.head_count")
        is_large = self.layers == self.large_depth
        return config | {"query_pre_attn_scalar": width if is_large else config["head_dim"]}

    def restore(self, part: str, name: str, tensor: GgufTensor) -> NamedTensors:
        if part.endswith("norm"):
            yield name, less_one(tensor)
        else:
            yield from super().restore(part, name, tensor)


class Gemma3Translation(Gemma2Translation):
    """Gemma 3's GGUF files."""

    model_type = "gemma3_text"
    large_depth = 62

    def read_config(self) -> dict[str, Any]:
        return {"sliding_window": 0} | super().read_config()


ARCHITECTURES = {"gemma2": Gemma2Translation, "gemma3": Gemma3Translation}
