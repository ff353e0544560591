"""GGUF files of SmolLM3."""

from typing import Any

from forerun.checkpoints.gguf.architectures.llama import LlamaTranslation


class SmolLm3Translation(LlamaTranslation):
    """SmolLM3's GGUF files, which may list the layers that rotate."""

    model_type = "smollm3"

    def read_config(self) -> dict[str, Any]:
        rotates = self.own.items("attention.rope_pattern", bool)
        return super().read_config() | {"no_rope_layers": list(map(int, rotates))}


ARCHITECTURES = {"smollm3": SmolLm3Translation}
