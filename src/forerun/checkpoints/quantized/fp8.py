"""FP8 as transformers, vLLM and DeepSeek save it: E4M3 weights, scaled by tensor or by block."""

from forerun.checkpoints.quantized.scaled import MXFP4_GROUP
from forerun.checkpoints.quantized.scheme import ModuleList, Parts
from forerun.checkpoints.quantized.tiles import has_fp8, read_fp8, tile_of
from forerun.checkpoints.settings import Settings
from forerun.checkpoints.stored import StoredTensor


class Fp8:
    """The `Scheme` of checkpoints whose quant_method is fp8, or one of its relatives."""

    method = "fp8"

    def __init__(self, settings: Settings) -> None:
        settings.allow_only("fmt", "e4m3", "float8_e4m3fn")
        settings.allow_only("expert_dtype", "fp8")
        # The tensors show the types of the scales. Activations are not rounded to FP8.
        settings.ignore("scale_fmt", "weight_per_tensor", "dequantize", "modules_to_convert")
        settings.ignore("activation_scheme", "activation_scale_ub", "act_per_tensor")
        settings.ignore("kv_cache_scheme")
        is_mx = settings.raw("quant_method") == "mxfp8"
        self._tile = tile_of(settings, "weight_block_size", (1, MXFP4_GROUP) if is_mx else (0, 0))
        self._skipped = ModuleList.of(settings, "modules_to_not_convert", "ignored_layers")

    def covers(self, parts: Parts, by_default: bool) -> bool:
        return by_default and not self._skipped.has(parts)

    def has_codes(self, parts: Parts) -> bool:
        return has_fp8(parts)

    def matrix(self, parts: Parts, outputs: int, inputs: int) -> StoredTensor:
        return read_fp8(parts, outputs, inputs, self._tile)
