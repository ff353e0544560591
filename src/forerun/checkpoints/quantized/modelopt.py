"""NVIDIA's ModelOpt: FP8 and FP4, in one algorithm or in one for each module."""

from forerun.checkpoints.quantized import tiles
from forerun.checkpoints.quantized.scaled import MXFP4_GROUP, NVFP4_GROUP, Tile
from forerun.checkpoints.quantized.scheme import ModuleList, Parts
from forerun.checkpoints.settings import Settings
from forerun.checkpoints.stored import StoredTensor
from forerun.errors import ModelError

# Algorithms that differ only in how they round activations are the same here.
_FP8_TILES: dict[str, Tile] = {
    "FP8": (0, 0),
    "FP8_PER_CHANNEL_PER_TOKEN": (1, 0),
    "FP8_PB_WO": (128, 128),
    "FP8_BLOCK_SCALES": (128, 128),
    "MXFP8": (1, MXFP4_GROUP),
}
_NVFP4 = ("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8")
_MXFP4 = ("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8", "W4A8_MXFP4_MXFP8")
_MIXED = "MIXED_PRECISION"


class ModelOpt:
    """The `Scheme` of ModelOpt's checkpoints."""

    method = "modelopt"

    def __init__(self, settings: Settings) -> None:
        # config_groups repeats quant_algo. The KV cache's type is the user's choice.
        settings.ignore("config_groups", "producer", "kv_cache_scheme", "kv_cache_quant_algo")
        self._skipped = ModuleList.of(settings, "ignore", "exclude_modules")
        is_mixed = str(settings.raw("quant_algo")).upper() == _MIXED
        self._usual = None if is_mixed else _algorithm_in(settings)
        settings.ignore("group_size")
        layers = settings.section("quantized_layers")
        self._by_module = {name: _algorithm_in(layers.section(name)) for name in layers.values}

    def covers(self, parts: Parts, by_default: bool) -> bool:
        if self._named(parts):
            return True
        return by_default and self._usual is not None and not self._skipped.has(parts)

    def has_codes(self, parts: Parts) -> bool:
        weight = parts.stored("weight")
        return weight is not None and (weight.dtype == "uint8" or tiles.has_fp8(parts))

    def matrix(self, parts: Parts, outputs: int, inputs: int) -> StoredTensor:
        if parts.has("pre_quant_scale"):
            raise ModelError(
                f"{parts.name} scales its inputs by a pre_quant_scale, which is not implemented; "
                "use a version without AWQ or SmoothQuant."
            )
        algorithm = self._named(parts) or self._usual or "NVFP4"
        if tiles.has_fp8(parts) or algorithm in _FP8_TILES:
            return tiles.read_fp8(parts, outputs, inputs, _FP8_TILES.get(algorithm, (0, 0)))
        if algorithm in _MXFP4:
            return tiles.read_mxfp4(parts, outputs, inputs, "weight")
        return tiles.read_nvfp4(parts, outputs, inputs, "weight", "weight_scale_2", divides=False)

    def _named(self, parts: Parts) -> str | None:
        """The algorithm listed for the module, or for one around it such as a layer's experts."""
        for name in parts.spellings:
            while name:
                if name in self._by_module:
                    return self._by_module[name]
                name = name.rpartition(".")[0]
        return None


def _algorithm_in(settings: Settings) -> str:
    algorithm = str(settings.raw("quant_algo")).upper()
    if algorithm not in (*_FP8_TILES, *_NVFP4, *_MXFP4):
        raise ModelError(
            f"{settings.name} is quantized with ModelOpt's {algorithm[:80]}, which is not "
            "supported; use an FP8, NVFP4 or MXFP4 version."
        )
    if algorithm in _NVFP4:
        settings.allow_only("group_size", NVFP4_GROUP)
    settings.ignore("group_size")  # the scales' shapes show it
    settings.allow_only("has_zero_point", False)
    settings.allow_only("pre_quant_scale", False)
    return algorithm
