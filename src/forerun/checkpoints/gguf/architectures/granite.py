"""GGUF files of Granite's dense models."""

from typing import Any, ClassVar

from forerun.checkpoints.gguf.architectures.llama import LlamaTranslation


class GraniteTranslation(LlamaTranslation):
    """Granite's GGUF files: Llama's, with multipliers."""

    model_type = "granite"
    keys: ClassVar[dict[str, str]] = LlamaTranslation.keys | {
        "embedding_scale": "embedding_multiplier",
        "residual_scale": "residual_multiplier",
        "logit_scale": "logits_scaling",
    }

    def read_config(self) -> dict[str, Any]:
        own, config = self.own, super().read_config()
        own.allow_only("rope.scaling.finetuned", True)  # here, false means no rotation at all
        own.allow_only("expert_count", 0)
        # Granite 4.0 Micro is a dense model that was converted from the hybrids' class, with these.
        own.ignore("expert_shared_feed_forward_length")
        own.ignore(*(key for key in own.values if key.startswith("ssm.")))
        widths = self.by_layer("feed_forward_length") or [0]
        return config | {
            "intermediate_size": widths[0],
            "attention_multiplier": own.number("attention.scale", 0) or config["head_dim"] ** -0.5,
        }


ARCHITECTURES = {"granite": GraniteTranslation}
