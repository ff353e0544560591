"""GGUF files of LFM2, 2.5 and 3."""

from typing import Any, ClassVar

from gguf import ExpertGatingFuncType

from forerun.checkpoints.gguf.header import GgufTensor
from forerun.checkpoints.gguf.translation import NamedTensors, Translation, depthwise

_LAYER_NAMES = Translation.layer_names | {
    "attn_norm": "operator_norm",
    "shortconv.conv": "conv.conv",
    "shortconv.in_proj": "conv.in_proj",
    "shortconv.out_proj": "conv.out_proj",
    "ffn_norm": "ffn_norm",
    "ffn_gate": "feed_forward.w1",
    "ffn_up": "feed_forward.w3",
    "ffn_down": "feed_forward.w2",
}


class LfmTranslation(Translation):
    """What the GGUF files of all LFM generations share."""

    keys: ClassVar[dict[str, str]] = Translation.keys | {
        "attention.layer_norm_rms_epsilon": "norm_eps",
        "shortconv.l_cache": "conv_L_cache",
    }
    outer_names: ClassVar[dict[str, str]] = Translation.outer_names | dict.fromkeys(
        ("token_embd_norm", "output_norm"), "model.embedding_norm"
    )
    layer_names: ClassVar[dict[str, str]] = _LAYER_NAMES | {
        "attn_output": "self_attn.out_proj",
        "attn_q_norm": "self_attn.q_layernorm",
        "attn_k_norm": "self_attn.k_layernorm",
    }

    def read_config(self) -> dict[str, Any]:
        config, heads = super().read_config(), self.by_layer("attention.head_count_kv")
        kinds = config.get("layer_types") or ["full_attention"] * len(heads)
        return config | {
            "layer_types": [kind if on else "conv" for kind, on in zip(kinds, heads, strict=False)],
            "conv_bias": self.has("shortconv.conv.bias"),
        }

    def restore(self, part: str, name: str, tensor: GgufTensor) -> NamedTensors:
        if name.endswith("conv.conv.weight"):
            yield name, depthwise(tensor)
        else:
            yield from super().restore(part, name, tensor)


class Lfm2Translation(LfmTranslation):
    """The GGUF files of dense LFM2 and 2.5."""

    model_type = "lfm2"

    def read_config(self) -> dict[str, Any]:
        return super().read_config() | {"block_auto_adjust_ff_dim": False}


class Lfm2MoeTranslation(LfmTranslation):
    """The GGUF files of LFM2 with experts."""

    model_type = "lfm2_moe"
    keys: ClassVar[dict[str, str]] = LfmTranslation.keys | {
        "leading_dense_block_count": "num_dense_layers",
        "expert_weights_scale": "routed_scaling_factor",
    }
    layer_names: ClassVar[dict[str, str]] = LfmTranslation.layer_names | {
        "ffn_gate_inp": "feed_forward.gate",
        "exp_probs_b.bias": "feed_forward.expert_bias",
        "ffn_gate_exps": "feed_forward.experts.{}.w1",
        "ffn_up_exps": "feed_forward.experts.{}.w3",
        "ffn_down_exps": "feed_forward.experts.{}.w2",
    }

    def read_config(self) -> dict[str, Any]:
        self.own.allow_only("expert_gating_func", ExpertGatingFuncType.SIGMOID)
        return super().read_config() | {"use_expert_bias": self.has("exp_probs_b.bias")}


class Lfm3Translation(LfmTranslation):
    """LFM3's GGUF files, whose tensors show whether it has gates and sandwich norms."""

    model_type = "lfm3"
    layer_names: ClassVar[dict[str, str]] = _LAYER_NAMES | {
        "attn_gate": "self_attn.gate_proj",
        "post_attention_norm": "post_operator_norm",
        "post_ffw_norm": "post_ffn_norm",
    }

    def read_config(self) -> dict[str, Any]:
        config = super().read_config()
        sliding_base = config.pop("rope_local_base_freq", 10000.0)
        return config | {
            "use_attention_gate": self.has("attn_gate.weight"),
            "use_sandwich_norm": self.has("post_ffw_norm.weight"),
            "rope_parameters": {
                "full_attention": {"rope_theta": config["rope_theta"]},
                "sliding_attention": {"rope_theta": sliding_base},
            },
        }


ARCHITECTURES = {"lfm2": Lfm2Translation, "lfm2moe": Lfm2MoeTranslation, "lfm3": Lfm3Translation}
