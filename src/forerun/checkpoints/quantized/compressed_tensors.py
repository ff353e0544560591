"""compressed-tensors: packed or plain integers, FP8, NVFP4 and MXFP4, by config group."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from forerun.checkpoints.quantized import tiles
from forerun.checkpoints.quantized.scaled import MXFP4_GROUP, NVFP4_GROUP, Tile
from forerun.checkpoints.quantized.scheme import Grid, Parts, compile_patterns
from forerun.checkpoints.settings import Settings
from forerun.checkpoints.stored import StoredTensor
from forerun.errors import ModelError

# Reads a module of so many outputs and inputs.
_Reader = Callable[[Parts, int, int], StoredTensor]

_PACKED = "pack-quantized"
_FORMATS: tuple[str, ...] = (_PACKED, "int-quantized", "float-quantized", "naive-quantized")
_FORMATS += ("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized")


class CompressedTensors:
    """The `Scheme` of compressed-tensors checkpoints, with a reader for each config group."""

    method = "compressed-tensors"

    def __init__(self, settings: Settings) -> None:
        usual = settings.choice("format", None, (*_FORMATS, "mixed-precision"))
        settings.ignore("kv_cache_scheme")  # the KV cache's type is the user's choice
        for key in ("transform_config", "moe_sparsity_config"):
            settings.allow_only(key, {})
        settings.section("sparsity_config").allow_only("format", "dense")
        # The rest of it describes zeros that are stored like any weight.
        settings.ignore("sparsity_config")
        self._ignored = _patterns(settings, "ignore")
        self._readers: list[tuple[re.Pattern[str], _Reader]] = []
        self._linear_reader: _Reader | None = None
        groups = settings.section("config_groups")
        for group in map(groups.section, groups.values):
            group.ignore("input_activations", "output_activations", "targets")
            if group.values.get("weights") is None:
                continue
            reader = _reader_of(group.section("weights"), group.choice("format", usual, _FORMATS))
            self._readers += [(pattern, reader) for pattern in _patterns(group, "targets")]
            if "Linear" in group.items("targets", str):
                self._linear_reader = reader

    def covers(self, parts: Parts, by_default: bool) -> bool:
        if any(pattern.match(name) for pattern in self._ignored for name in parts.spellings):
            return False
        return (by_default or parts.name == "lm_head") and self._reader_for(parts) is not None

    def has_codes(self, parts: Parts) -> bool:
        weight = parts.stored("weight")
        is_int8 = weight is not None and weight.dtype == "int8"
        return is_int8 or tiles.has_fp8(parts) or parts.has("weight_packed")

    def matrix(self, parts: Parts, outputs: int, inputs: int) -> StoredTensor:
        reader = self._reader_for(parts)
        if reader is None:
            raise ModelError(
                f"{parts.name} is quantized but no config group targets it; check that the "
                "weights and config.json belong together."
            )
        parts.ignore("weight_shape")
        return reader(parts, outputs, inputs)

    def _reader_for(self, parts: Parts) -> _Reader | None:
        """That of the group that targets a module. A match by name wins over one by class."""
        for pattern, reader in self._readers:
            if any(map(pattern.match, parts.spellings)):
                return reader
        return self._linear_reader


def _reader_of(weights: Settings, stored_format: str) -> _Reader:
    weights.allow_only("dynamic", False)
    reordered = weights.raw("actorder") in (True, "group", "dynamic")
    symmetric = weights.flag("symmetric", True)
    is_float = weights.choice("type", "int", ("int", "float")) == "float"
    if stored_format == _PACKED and not is_float:
        weights.allow_only("strategy", "group", "channel")
        return partial(_read_packed, Grid.of(weights, "num_bits", symmetric, reordered))
    if reordered:
        raise weights.not_implemented("actorder", weights.raw("actorder"))
    bits = weights.size("num_bits")
    if not is_float and bits <= 8:
        return partial(tiles.read_int8, tile=_tile_of(weights), symmetric=symmetric)
    weights.allow_only("symmetric", True)
    weights.allow_only("num_bits", 4, 8)
    if bits == 8:
        return partial(tiles.read_fp8, tile=_tile_of(weights))
    weights.allow_only("strategy", "group", "tensor_group")
    weights.allow_only("group_size", NVFP4_GROUP, MXFP4_GROUP)
    if weights.size("group_size") == MXFP4_GROUP:
        return partial(tiles.read_mxfp4, codes="weight_packed")
    return partial(
        tiles.read_nvfp4, codes="weight_packed", factor="weight_global_scale", divides=True
    )


def _tile_of(weights: Settings) -> Tile:
    group = max(0, weights.size("group_size", -1, low=-1))
    strategies = ("tensor", "channel", "group", "block")
    strategy = weights.choice("strategy", "group" if group else "tensor", strategies)
    if strategy == "block":
        return tiles.tile_of(weights, "block_structure", (128, 128))
    if group % 32:
        raise weights.not_implemented("group_size", group)
    return (0, 0) if strategy == "tensor" else (1, group)


def _read_packed(grid: Grid, parts: Parts, outputs: int, inputs: int) -> StoredTensor:
    groups = grid.groups(inputs)
    codes = parts.words("weight_packed", outputs, grid.words(inputs))
    scales = parts.floats("weight_scale", outputs, groups)
    zero_shape = grid.words(outputs), groups
    zeros = None if grid.symmetric else parts.words("weight_zero_point", *zero_shape)
    has_ids = grid.reordered or parts.has("weight_g_idx")
    group_ids = parts.words("weight_g_idx", inputs) if has_ids else None

    def read() -> Any:
        unpacked_zeros = None if zeros is None else grid.unpack_rows(zeros.read(), outputs)
        return grid.unpack_columns(codes.read(), inputs), scales.read(), unpacked_zeros

    return grid.matrix(parts.name, outputs, inputs, scales, read, group_ids)


def _patterns(settings: Settings, key: str) -> list[re.Pattern[str]]:
    """Compiles a list of modules.

    Each entry is a module's whole name, or re: and a regular expression.
    """
    patterns = [
        entry[3:] if entry.startswith("re:") else re.escape(entry) + "$"
        for entry in settings.items(key, str)
    ]
    return compile_patterns(settings, key, patterns)
