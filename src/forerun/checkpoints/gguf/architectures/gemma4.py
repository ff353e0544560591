"""GGUF files of Gemma 4, whose norms are stored as they multiply."""

from typing import Any, ClassVar

import numpy as np
from gguf import GGMLQuantizationType

from forerun.checkpoints.gguf.architectures.gemma3 import Gemma2Translation
from forerun.checkpoints.gguf.header import GgufModel, GgufTensor
from forerun.checkpoints.gguf.translation import NamedTensors, Translation
from forerun.checkpoints.stored import StoredTensor


class Gemma4Translation(Translation):
    """Gemma 4's GGUF files, whose head sizes and KV heads differ by layer."""

    model_type = "gemma4_text"
    keys: ClassVar[dict[str, str]] = Translation.keys | {
        "attention.shared_kv_layers": "num_kv_shared_layers",
        "expert_count": "num_experts",
        "expert_used_count": "top_k_experts",
    }
    outer_names: ClassVar[dict[str, str]] = Translation.outer_names | {
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
    }
    layer_names: ClassVar[dict[str, str]] = Gemma2Translation.layer_names | {
        "layer_output_scale.weight": "layer_scalar",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        **{f"ffn_{part}_exps": f"experts.{{}}.{part}_proj" for part in ("gate", "up", "down")},
    }

    def read_config(self) -> dict[str, Any]:
        own, tensors, config = self.own, self.model.tensors, super().read_config()
        slides = own.items("attention.sliding_window_pattern", bool)
        if len(slides) != self.layers or all(slides):
            raise own.not_implemented("attention.sliding_window_pattern", slides)
        # The plain keys are those of full attention.
        sizes = {True: self.head_size("_swa"), False: self.head_size("")}
        counts = self.by_layer("attention.head_count_kv")
        widths = self.by_layer("feed_forward_length") or [0]
        local_theta = config.pop("rope_local_base_freq", 1e4)
        table = tensors.get("per_layer_token_embd.weight")
        return config | {
            "head_dim": sizes[True],
            "num_key_value_heads": min(counts, default=0),
            "per_layer_config": {
                str(layer): {"head_dim": sizes[is_sliding], "num_key_value_heads": count}
                for layer, (is_sliding, count) in enumerate(zip(slides, counts, strict=False))
            },
            "attention_k_eq_v": f"blk.{slides.index(False)}.attn_v.weight" not in tensors,
            # The file gives the share that rotates in rope_freqs, which only full attention reads.
            "rope_parameters": {
                "full_attention": {"rope_theta": config["rope_theta"]},
                "sliding_attention": {"rope_theta": local_theta},
            },
            "intermediate_size": widths[0],
            "use_double_wide_mlp": widths[-1] != widths[0],
            "enable_moe_block": bool(config.get("num_experts")),
            "hidden_size_per_layer_input": own.size("embedding_length_per_layer_input", 0, low=0),
            "vocab_size_per_layer_input": table.shape[0] if table else None,
        }

    def read_heads(self) -> dict[str, Any]:
        return {}  # they differ by layer

    def head_size(self, suffix: str) -> int:
        size = self.own.size(f"attention.key_length{suffix}")
        self.own.allow_only(f"attention.value_length{suffix}", size)
        self.own.allow_only(f"rope.dimension_count{suffix}", size)
        return size


class AssistantTranslation(Gemma4Translation):
    """The GGUF files of Gemma 4's assistant. llama.cpp's converter now leaves out the ordered
    embeddings, which earlier ones kept under two sets of names."""

    model_type = "gemma4_assistant"
    outer_names: ClassVar[dict[str, str]] = Gemma4Translation.outer_names | {
        "nextn.pre_projection": "pre_projection",
        "nextn.post_projection": "post_projection",
        **dict.fromkeys(("masked_embd_centroids", "mtp_centroids"), "masked_embedding.centroids"),
    }

    def __init__(self, model: GgufModel, architecture: str) -> None:
        super().__init__(model, architecture)
        self.layers = self.own.size("block_count")  # all count as predicting further tokens

    def read_config(self) -> dict[str, Any]:
        own, text = self.own, super().read_config() | {"model_type": "gemma4_text"}
        own.ignore("n_centroids", "centroid_count", "use_ordered_embeddings")
        own.ignore("requires_target_arch", "attention.k_eq_v")
        centroids = [t for name, t in self.model.tensors.items() if "_centroids" in name]
        return {
            "model_type": self.model_type,
            "text_config": text,
            "tie_word_embeddings": text["tie_word_embeddings"],
            "backbone_hidden_size": own.size("embedding_length_out"),
            "use_ordered_embeddings": bool(centroids),
            "num_centroids": centroids[0].shape[0] if centroids else None,
            "centroid_intermediate_top_k": own.raw("centroid_top_k"),
        }

    def translate(self, name: str, tensor: GgufTensor) -> NamedTensors:
        if name.removesuffix(".weight") not in ("masked_embd_ordering", "mtp_token_ordering"):
            return super().translate(name, tensor)
        kind = np.dtype(np.float32 if tensor.type == GGMLQuantizationType.F32 else np.int32)
        ids = StoredTensor((tensor.bytes // 4,), kind.name, lambda: tensor.read_bytes().view(kind))
        return iter([("masked_embedding.token_ordering", ids)])


ARCHITECTURES = {"gemma4": Gemma4Translation, "gemma4-assistant": AssistantTranslation}
