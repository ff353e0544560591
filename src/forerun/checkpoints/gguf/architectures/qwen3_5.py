"""GGUF files of Qwen3-Next and of Qwen3.5 to 3.8."""

import re
from typing import Any, ClassVar

from forerun.checkpoints.gguf.ggml_types import stored_tensor
from forerun.checkpoints.gguf.header import GgufTensor
from forerun.checkpoints.gguf.translation import (
    NamedTensors,
    Translation,
    depthwise,
    less_one,
    log_rates,
)

_FUSED = re.compile(r"blk\.(\d+)\.(attn_qkv|attn_qkv_gate|ssm_beta_alpha)(\.weight|\.bias)")


class Qwen3NextTranslation(Translation):
    """Qwen3-Next's GGUF files, which call Gated DeltaNet's parts `ssm`."""

    model_type = "qwen3_next"
    keys: ClassVar[dict[str, str]] = Translation.keys | {
        "ssm.conv_kernel": "linear_conv_kernel_dim",
        "ssm.state_size": "linear_key_head_dim",
        "ssm.group_count": "linear_num_key_heads",
        "ssm.time_step_rank": "linear_num_value_heads",
        "full_attention_interval": "full_attention_interval",
        "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    }
    layer_names: ClassVar[dict[str, str]] = Translation.layer_names | {
        "post_attention_norm": "post_attention_layernorm",
        "attn_qkv": "linear_attn.in_proj_qkv",
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_in": "linear_attn.in_proj_qkvz",
        "ssm_ba": "linear_attn.in_proj_ba",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_a": "linear_attn.A_log",
        "ssm_dt.bias": "linear_attn.dt_bias",
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
        "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
        "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
        "ffn_up_shexp": "mlp.shared_expert.up_proj",
        "ffn_down_shexp": "mlp.shared_expert.down_proj",
    }

    def read_config(self) -> dict[str, Any]:
        own = self.own
        own.ignore("rope.dimension_sections")  # which only images tell apart
        value_dim = own.size("ssm.inner_size") // own.size("ssm.time_step_rank")
        config = super().read_config() | {"linear_value_head_dim": value_dim}
        if recurs := own.items("attention.recurrent_layers", bool)[: self.layers]:
            config["layer_types"] = [f"{'linear' if on else 'full'}_attention" for on in recurs]
        return config

    def translate(self, name: str, tensor: GgufTensor) -> NamedTensors:
        """Also splits the matrices over one input that newer converters join."""
        layer, part, suffix = match.groups() if (match := _FUSED.fullmatch(name)) else ("", "", "")
        heads, width = self.own.size("ssm.time_step_rank"), self.own.size("ssm.inner_size")
        if part == "attn_qkv_gate":
            widths = {"attn_qkv": tensor.shape[0] - width, "attn_gate": width}
            return self.translate_parts(layer, suffix, tensor, widths)
        if part == "ssm_beta_alpha":
            widths = {"ssm_beta": heads, "ssm_alpha": heads}
            return self.translate_parts(layer, suffix, tensor, widths)
        if part == "attn_qkv" and f"blk.{layer}.attn_output.weight" in self.model.tensors:
            return self.translate_qkv(layer, suffix, tensor)
        return super().translate(name, tensor)

    def restore(self, part: str, name: str, tensor: GgufTensor) -> NamedTensors:
        if part == "ssm_a":
            yield name, log_rates(tensor)
        elif part == "ssm_conv1d":
            yield name, depthwise(tensor)
        elif part == "ffn_gate_inp_shexp" and len(tensor.shape) == 1:
            yield name, stored_tensor(tensor).reshaped(1, *tensor.shape)
        elif part.endswith("norm") and part != "ssm_norm":
            yield name, less_one(tensor)
        else:
            yield from super().restore(part, name, tensor)


class Qwen35Translation(Qwen3NextTranslation):
    """Dense Qwen3.5's GGUF files, whose value heads are reordered."""

    model_type = "qwen3_5_text"

    def read_config(self) -> dict[str, Any]:
        # The converter reorders the value heads, which are then also the columns of ssm_out. Those
        # of a quantized matrix cannot be moved back, so the model runs in the file's order.
        return super().read_config() | {"tiled_value_heads": True}


class Qwen35MoeTranslation(Qwen35Translation):
    """The GGUF files of Qwen3.5 with experts."""

    model_type = "qwen3_5_moe_text"


ARCHITECTURES = {
    "qwen3next": Qwen3NextTranslation,
    "qwen35": Qwen35Translation,
    "qwen35moe": Qwen35MoeTranslation,
}
