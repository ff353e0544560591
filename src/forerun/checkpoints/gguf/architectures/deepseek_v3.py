"""GGUF files of GLM and DeepSeek-V3. llama.cpp files those with latent attention under V2."""

from typing import Any, ClassVar

from gguf import ExpertGatingFuncType

from forerun.checkpoints.gguf.header import GgufTensor
from forerun.checkpoints.gguf.translation import SIGMOID_ROUTING_KEYS, NamedTensors, Translation
from forerun.errors import ModelError


class Glm4MoeTranslation(Translation):
    """The GGUF files of GLM-4.5 to 4.7, whose experts are DeepSeek-V3's."""

    model_type = "glm4_moe"
    keys: ClassVar[dict[str, str]] = Translation.keys | SIGMOID_ROUTING_KEYS
    layer_names: ClassVar[dict[str, str]] = Translation.layer_names | {
        "post_attention_norm": "post_attention_layernorm",
        "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
        "ffn_gate_shexp": "mlp.shared_experts.gate_proj",
        "ffn_up_shexp": "mlp.shared_experts.up_proj",
        "ffn_down_shexp": "mlp.shared_experts.down_proj",
    }

    def read_config(self) -> dict[str, Any]:
        own = self.own
        own.allow_only("expert_gating_func", ExpertGatingFuncType.SIGMOID)
        config: dict[str, Any] = {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0}
        config |= {"attention_bias": True} if self.has("attn_q.bias") else {}
        config |= {"use_qk_norm": True} if self.has("attn_q_norm.weight") else {}
        return (
            config
            | super().read_config()
            | {
                "first_k_dense_replace": own.size("leading_dense_block_count", 0, low=0),
                "norm_topk_prob": own.flag("expert_weights_norm", False),
            }
        )


class DeepseekV3Translation(Glm4MoeTranslation):
    """The GGUF files of DeepSeek-V3 and GLM-4.7-Flash."""

    model_type = "deepseek_v3"
    keys: ClassVar[dict[str, str]] = Glm4MoeTranslation.keys | {
        "attention.kv_lora_rank": "kv_lora_rank",
        "rope.dimension_count": "qk_rope_head_dim",
    }
    layer_names: ClassVar[dict[str, str]] = Glm4MoeTranslation.layer_names | {
        "attn_q_a": "self_attn.q_a_proj",
        "attn_q_a_norm": "self_attn.q_a_layernorm",
        "attn_q_b": "self_attn.q_b_proj",
        "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
        "attn_kv_a_norm": "self_attn.kv_a_layernorm",
        "attn_kv_b": "self_attn.kv_b_proj",
        "attn_k_b": "self_attn.k_b_proj.{}",
        "attn_v_b": "self_attn.v_b_proj.{}",
    }

    def read_config(self) -> dict[str, Any]:
        own = self.own
        # GLM's files do not name their gating function, but only the sigmoid has a bias.
        if not self.has("exp_probs_b.bias"):
            raise ModelError(
                f"{own.name} does not route as DeepSeek-V3 does (it has no exp_probs_b), and "
                "DeepSeek-V2 is not implemented; use a model of the later kind."
            )
        config = super().read_config()
        # The file has a tenth of mscale_all_dim, and llama.cpp takes mscale to be the same.
        mscale = 10 * own.number("rope.scaling.yarn_log_multiplier", 0)
        if mscale and "rope_scaling" in config:
            config["rope_scaling"] |= {"mscale": mscale, "mscale_all_dim": mscale}
        return config | {"q_lora_rank": own.size("attention.q_lora_rank", 0, low=0)}

    def read_heads(self) -> dict[str, Any]:
        """Newer files describe the latent as one KV head, and the true heads under other keys."""
        own = self.own
        own.ignore("attention.head_count_kv", "attention.key_length", "attention.value_length")
        suffix = "_mla" if "attention.key_length_mla" in own.values else ""
        key_dim = own.size(f"attention.key_length{suffix}")
        return {
            "qk_nope_head_dim": key_dim - own.size("rope.dimension_count"),
            "v_head_dim": own.size(f"attention.value_length{suffix}"),
        }

    def translate(self, name: str, tensor: GgufTensor) -> NamedTensors:
        """Some files have attn_kv_b both whole and in parts, whose layout then varies."""
        layer, _, part = name.removesuffix(".weight").rpartition(".")
        if part in ("attn_k_b", "attn_v_b") and f"{layer}.attn_kv_b.weight" in self.model.tensors:
            return iter(())
        return super().translate(name, tensor)


ARCHITECTURES = {"deepseek2": DeepseekV3Translation, "glm4moe": Glm4MoeTranslation}
