"""GGUF files of Ministral 3 and Mistral Small 3."""

from typing import Any

from forerun.checkpoints.gguf.architectures.llama import LlamaTranslation


class Mistral3Translation(LlamaTranslation):
    """The GGUF files of the architecture `mistral3`, read as Ministral 3."""

    model_type = "ministral3"

    def read_config(self) -> dict[str, Any]:
        own, config = self.own, super().read_config()
        rope = config.pop("rope_scaling", {"rope_type": "default"})
        if all_dim := own.number("rope.scaling.yarn_log_multiplier", 0):
            rope |= {"mscale": 1.0, "mscale_all_dim": all_dim}  # the file has no key for the first
        rope["llama_4_scaling_beta"] = own.number("attention.temperature_scale", 0)
        return config | {"rope_parameters": rope}


ARCHITECTURES = {"mistral3": Mistral3Translation}
