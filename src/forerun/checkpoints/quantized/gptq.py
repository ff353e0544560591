"""GPTQ: codes packed along the inputs, zeros along the outputs."""

import re
from typing import Any

from forerun.checkpoints.quantized.scheme import Grid, Parts, compile_patterns
from forerun.checkpoints.settings import Settings
from forerun.checkpoints.stored import StoredTensor


class Gptq:
    """The `Scheme` of GPTQ checkpoints, with or without activation order."""

    method = "gptq"

    def __init__(self, settings: Settings) -> None:
        settings.allow_only("is_marlin_format", False)
        self._excluded = _exclusions(settings)
        settings.allow_only("pack_dtype", "int32")
        settings.allow_only("rotation")
        settings.allow_only("adapter", {})
        settings.ignore("format", "checkpoint_format")
        key = "checkpoint_format" if "checkpoint_format" in settings.values else "format"
        # The first format stores each zero point less one.
        self._zero_bias = int(settings.choice(key, "gptq", ("gptq", "gptq_v2")) == "gptq")
        symmetric, reordered = settings.flag("sym", False), settings.flag("desc_act", False)
        self._grid = Grid.of(settings, "bits", symmetric, reordered)
        self._has_head = settings.flag("lm_head", False)

    def covers(self, parts: Parts, by_default: bool) -> bool:
        if any(pattern.match(name) for pattern in self._excluded for name in parts.spellings):
            return False
        return by_default or (parts.name == "lm_head" and self._has_head)

    def has_codes(self, parts: Parts) -> bool:
        return parts.has("qweight")

    def matrix(self, parts: Parts, outputs: int, inputs: int) -> StoredTensor:
        grid, groups = self._grid, self._grid.groups(inputs)
        codes = parts.words("qweight", grid.words(inputs), outputs)
        zeros = parts.words("qzeros", groups, grid.words(outputs))
        scales = parts.floats("scales", groups, outputs)
        group_ids = parts.words("g_idx", inputs) if grid.reordered or parts.has("g_idx") else None

        def read() -> Any:
            stored_zeros = grid.unpack_columns(zeros.read(), outputs)
            true_zeros = (stored_zeros + self._zero_bias) & 2**grid.bits - 1
            return grid.unpack_columns(codes.read().T, inputs), scales.read().T, true_zeros.T

        return grid.matrix(parts.name, outputs, inputs, scales, read, group_ids)


def _exclusions(settings: Settings) -> list[re.Pattern[str]]:
    """The patterns of the modules that stay floats: the keys of `dynamic` that start with "-:"."""
    rules = settings.section("dynamic").values
    settings.ignore("dynamic")
    for pattern, changes in rules.items():
        if changes and not pattern.startswith("-:"):
            raise settings.not_implemented("dynamic", {pattern: changes})
    excluded = [pattern[2:] for pattern in rules if pattern.startswith("-:")]
    return compile_patterns(settings, "dynamic", excluded)
