"""GGUF files of Qwen 1.5 to Qwen3."""

from typing import Any

from forerun.checkpoints.gguf.translation import Translation


class Qwen2Translation(Translation):
    """The GGUF files of Qwen 1.5 to 2.5."""

    model_type = "qwen2"


class Qwen3Translation(Translation):
    """Dense Qwen3's GGUF files."""

    model_type = "qwen3"


class Qwen3MoeTranslation(Translation):
    """Qwen3-MoE's GGUF files, whose expert weights are always renormalized."""

    model_type = "qwen3_moe"

    def read_config(self) -> dict[str, Any]:
        return super().read_config() | {"norm_topk_prob": True}


ARCHITECTURES = {
    "qwen2": Qwen2Translation,
    "qwen3": Qwen3Translation,
    "qwen3moe": Qwen3MoeTranslation,
}
