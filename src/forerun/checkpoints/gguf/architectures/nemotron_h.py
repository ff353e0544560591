"""GGUF files of Nemotron-H and Nemotron 3."""

import math
from typing import Any, ClassVar

from forerun.checkpoints.gguf.ggml_types import stored_tensor
from forerun.checkpoints.gguf.header import GgufTensor
from forerun.checkpoints.gguf.translation import (
    SIGMOID_ROUTING_KEYS,
    NamedTensors,
    Translation,
    depthwise,
    log_rates,
)

# A tensor that only this kind of layer has. Any other layer is an MLP.
_KINDS = {"ssm_in": "mamba", "attn_output": "attention", "ffn_gate_inp": "moe"}


class NemotronHTranslation(Translation):
    """Nemotron-H's GGUF files. Nothing rotates, but the converter reorders queries and keys."""

    model_type = "nemotron_h"
    pairs_rotary_rows = True
    keys: ClassVar[dict[str, str]] = (
        Translation.keys
        | SIGMOID_ROUTING_KEYS
        | {
            "attention.layer_norm_rms_epsilon": "layer_norm_epsilon",
            "attention.layer_norm_epsilon": "layer_norm_epsilon",
            "ssm.conv_kernel": "conv_kernel",
            "ssm.state_size": "ssm_state_size",
            "ssm.group_count": "n_groups",
            "ssm.time_step_rank": "mamba_num_heads",
            "expert_shared_feed_forward_length": "moe_shared_expert_intermediate_size",
            "moe_latent_size": "moe_latent_size",
        }
    )
    outer_names: ClassVar[dict[str, str]] = Translation.outer_names | {
        "output_norm": "model.norm_f"
    }
    layer_names: ClassVar[dict[str, str]] = {
        "attn_norm": "norm",
        "attn_q": "mixer.q_proj",
        "attn_k": "mixer.k_proj",
        "attn_v": "mixer.v_proj",
        "attn_output": "mixer.o_proj",
        "ssm_in": "mixer.in_proj",
        "ssm_conv1d": "mixer.conv1d",
        "ssm_dt.bias": "mixer.dt_bias",
        "ssm_a": "mixer.A_log",
        "ssm_d": "mixer.D",
        "ssm_norm": "mixer.norm",
        "ssm_out": "mixer.out_proj",
        "ffn_up": "mixer.up_proj",
        "ffn_down": "mixer.down_proj",
        "ffn_gate_inp": "mixer.gate",
        "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
        "ffn_up_exps": "mixer.experts.{}.up_proj",
        "ffn_down_exps": "mixer.experts.{}.down_proj",
        "ffn_up_shexp": "mixer.shared_experts.up_proj",
        "ffn_down_shexp": "mixer.shared_experts.down_proj",
        "ffn_latent_down": "mixer.fc1_latent_proj",
        "ffn_latent_up": "mixer.fc2_latent_proj",
    }
    mtp_names: ClassVar[dict[str, str]] = Translation.mtp_names | {
        "post_attention_norm": "mtp.layers.1.norm"
    }

    def read_config(self) -> dict[str, Any]:
        own, tensors = self.own, self.model.tensors
        # Some converters give a dense model's layers a feed_forward_length of 0.
        widths = (tensors[name].shape[0] for name in tensors if name.endswith(".ffn_up.weight"))
        return super().read_config() | {
            "layers_block_type": list(map(self._kind_of, range(self.layers))),
            "intermediate_size": next(widths, None),
            "mamba_head_dim": own.size("ssm.inner_size") // own.size("ssm.time_step_rank"),
            "use_conv_bias": self.has("ssm_conv1d.bias"),
            "use_bias": self.has("ssm_in.bias"),
            "mlp_bias": self.has("ffn_down.bias") or self.has("ffn_down_shexp.bias"),
            "norm_topk_prob": own.flag("expert_weights_norm", False),
            "partial_rotary_factor": 1.0,
        }

    def _kind_of(self, layer: int) -> str:
        stored = (part for part in _KINDS if f"blk.{layer}.{part}.weight" in self.model.tensors)
        return _KINDS.get(next(stored, ""), "mlp")

    def mtp_layer_of(self, part: str) -> str:
        """The converter folds the MTP layer's two blocks into one."""
        return f"mtp.layers.{0 if part.startswith('attn_') else 1}."

    def restore(self, part: str, name: str, tensor: GgufTensor) -> NamedTensors:
        if part in ("ssm_a", "ssm_d", "ssm_norm"):  # vectors, stored by head or by group
            stored = log_rates(tensor) if part == "ssm_a" else stored_tensor(tensor)
            yield name, stored.reshaped(math.prod(tensor.shape))
        elif name.endswith("conv1d.weight"):
            yield name, depthwise(tensor)
        else:
            yield from super().restore(part, name, tensor)


ARCHITECTURES = dict.fromkeys(("nemotron_h", "nemotron_h_moe"), NemotronHTranslation)
