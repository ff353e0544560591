"""GLM-4.5 to 4.7: DeepSeek-V3's experts, and plain attention in which half of a head rotates."""

from typing import Any, ClassVar

from forerun.models.architectures.deepseek_v3 import DeepseekMoe
from forerun.models.blocks import Block


class Glm4Moe(DeepseekMoe):
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "first_k_dense_replace": 1,
        "num_experts_per_tok": 8,
    }
    has_partial_rotation = True

    def read_attention(self, name: str, layer: int, **variant: Any) -> Block:
        return super().read_attention(
            name,
            layer,
            input_bias=self.config.flag("attention_bias", False),
            head_norm=self.read_norm if self.config.flag("use_qk_norm", False) else None,
        )


MODEL_TYPES = {"glm4_moe": Glm4Moe}
