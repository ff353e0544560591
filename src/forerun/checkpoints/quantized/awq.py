"""AWQ in its GEMM layout: codes and zeros packed along the outputs, interleaved."""

from typing import Any

from forerun.checkpoints.quantized.scheme import Grid, ModuleList, Parts
from forerun.checkpoints.settings import Settings
from forerun.checkpoints.stored import StoredTensor

# The output that each nibble of a word belongs to, from the low bits up.
_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)


class Awq:
    """The `Scheme` of 4-bit AWQ checkpoints."""

    method = "awq"

    def __init__(self, settings: Settings) -> None:
        settings = settings.with_defaults(
            bits=settings.raw("w_bit"), group_size=settings.raw("q_group_size")
        )
        for key in ("version", "format"):
            settings.allow_only(key, "gemm", "GEMM")
        settings.allow_only("backend", "autoawq", "auto")
        settings.allow_only("zero_point", True)
        settings.allow_only("bits", 4)
        self._grid = Grid.of(settings, "bits", symmetric=False)
        self._skipped = ModuleList.of(settings, "modules_to_not_convert")

    def covers(self, parts: Parts, by_default: bool) -> bool:
        return by_default and not self._skipped.has(parts)

    def has_codes(self, parts: Parts) -> bool:
        return parts.has("qweight")

    def matrix(self, parts: Parts, outputs: int, inputs: int) -> StoredTensor:
        grid, groups = self._grid, self._grid.groups(inputs)
        codes = parts.words("qweight", inputs, grid.words(outputs))
        zeros = parts.words("qzeros", groups, grid.words(outputs))
        scales = parts.floats("scales", groups, outputs)

        def read() -> Any:
            return (
                grid.unpack_rows(codes.read().T, outputs, _ORDER),
                scales.read().T,
                grid.unpack_rows(zeros.read().T, outputs, _ORDER),
            )

        return grid.matrix(parts.name, outputs, inputs, scales, read)
