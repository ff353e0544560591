"""GGUF files of gpt-oss."""

from typing import Any, ClassVar

from forerun.checkpoints.gguf.translation import Translation


class GptOssTranslation(Translation):
    """gpt-oss's GGUF files, with attention sinks."""

    model_type = "gpt_oss"
    layer_names: ClassVar[dict[str, str]] = Translation.layer_names | {
        "attn_sinks.weight": "self_attn.sinks",
        "post_attention_norm": "post_attention_layernorm",
        "ffn_gate_inp": "mlp.router",
    }

    def read_config(self) -> dict[str, Any]:
        config: dict[str, Any] = {"attention_bias": False} | super().read_config()
        config["intermediate_size"] = config.pop("moe_intermediate_size", None)
        if scaling := config.get("rope_scaling"):
            scaling.setdefault("truncate", False)  # most files are older than their key for it
        else:
            config["rope_parameters"] = {"rope_type": "default"}
        return config


ARCHITECTURES = {"gpt-oss": GptOssTranslation}
