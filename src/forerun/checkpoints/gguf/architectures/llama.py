"""GGUF files of Llama, which are also those of Mistral and Mixtral, and of Phi-3."""

from typing import ClassVar

from forerun.checkpoints.gguf.header import GgufModel
from forerun.checkpoints.gguf.translation import Translation


class LlamaTranslation(Translation):
    """Llama's GGUF files, whose query and key rows are permuted for rotation."""

    model_type = "llama"
    pairs_rotary_rows = True


class MixtralTranslation(LlamaTranslation):
    """Llama GGUF files that have experts."""

    model_type = "mixtral"
    layer_names: ClassVar[dict[str, str]] = Translation.layer_names | {
        "ffn_gate_inp": "block_sparse_moe.gate",
        "ffn_gate_exps": "block_sparse_moe.experts.{}.w1",
        "ffn_up_exps": "block_sparse_moe.experts.{}.w3",
        "ffn_down_exps": "block_sparse_moe.experts.{}.w2",
    }


class Phi3Translation(Translation):
    """Phi-3's GGUF files, with fused gate and up projections."""

    model_type = "phi3"
    layer_names: ClassVar[dict[str, str]] = Translation.layer_names | {
        "attn_qkv": "self_attn.qkv_proj",
        "ffn_up": "mlp.gate_up_proj",
    }


def llama_or_mixtral(model: GgufModel, architecture: str) -> Translation:
    has_experts = model.metadata.values.get(f"{architecture}.expert_count")
    return (MixtralTranslation if has_experts else LlamaTranslation)(model, architecture)


ARCHITECTURES = {"llama": llama_or_mixtral, "phi3": Phi3Translation}
