"""compressed-tensors in its pack-quantized format: integer weights, float activations."""

import re
from typing import Any

from forerun.backends.quantized_weight import QuantSpec
from forerun.checkpoints.quantized.scheme import Grid, Parts, compile_patterns
from forerun.checkpoints.settings import Settings
from forerun.errors import ModelError


class CompressedTensors:
    """The `Scheme` of compressed-tensors checkpoints, with a grid for each config group."""

    method = "compressed-tensors"
    marker = "weight_packed"

    def __init__(self, settings: Settings) -> None:
        settings.choice("format", None, ("pack-quantized",))
        for key in ("kv_cache_scheme", "transform_config", "moe_sparsity_config"):
            settings.allow_only(key, {})
        settings.section("sparsity_config").allow_only("format", "dense")
        settings.ignore(
            "sparsity_config"
        )  # the rest describes zeros that are stored like any weight
        self._ignored = _patterns(settings, "ignore")
        self._grids: list[tuple[re.Pattern[str], Grid]] = []
        self._linear_grid: Grid | None = None
        groups = settings.section("config_groups")
        for group in map(groups.section, groups.values):
            grid = _grid_of(group)
            self._grids += [(pattern, grid) for pattern in _patterns(group, "targets")]
            if "Linear" in group.items("targets", str):
                self._linear_grid = grid

    def covers(self, module: str, by_default: bool) -> bool:
        if any(pattern.match(module) for pattern in self._ignored):
            return False
        return (by_default or module == "lm_head") and self._grid_for(module) is not None

    def quant_spec(self, parts: Parts, outputs: int, inputs: int) -> QuantSpec:
        grid = self._grid_for(parts.name)
        if grid is None:
            raise ModelError(
                f"{parts.name} is quantized but no config group targets it; check that the "
                "weights and config.json belong together."
            )
        groups = grid.groups(inputs)
        codes = parts.words("weight_packed", outputs, grid.words(inputs))
        scales = parts.floats("weight_scale", outputs, groups)
        zeros = (
            None
            if grid.symmetric
            else parts.words("weight_zero_point", grid.words(outputs), groups)
        )
        has_ids = grid.reordered or parts.has("weight_g_idx")
        group_ids = parts.words("weight_g_idx", inputs) if has_ids else None
        parts.ignore("weight_shape")

        def read() -> Any:
            unpacked_zeros = None if zeros is None else grid.unpack_rows(zeros.read(), outputs)
            return grid.unpack_columns(codes.read(), inputs), scales.read(), unpacked_zeros

        return grid.quant_spec(parts.name, inputs, scales.dtype, read, group_ids)

    def _grid_for(self, module: str) -> Grid | None:
        """The grid that targets a module. A match by name wins over one by class."""
        named = (grid for pattern, grid in self._grids if pattern.match(module))
        return next(named, self._linear_grid)


def _grid_of(group: Settings) -> Grid:
    group.allow_only("input_activations")
    group.allow_only("output_activations")
    group.allow_only("format", "pack-quantized")
    weights = group.section("weights")
    weights.allow_only("type", "int")
    weights.allow_only("strategy", "group", "channel")
    weights.allow_only("dynamic", False)
    reordered = weights.raw("actorder") in (True, "group", "dynamic")
    return Grid.of(weights, "num_bits", weights.flag("symmetric", True), reordered)


def _patterns(settings: Settings, key: str) -> list[re.Pattern[str]]:
    """Compiles a list of modules.

    Each entry is a module's whole name, or re: and a regular expression.
    """
    patterns = [
        entry[3:] if entry.startswith("re:") else re.escape(entry) + "$"
        for entry in settings.items(key, str)
    ]
    return compile_patterns(settings, key, patterns)
