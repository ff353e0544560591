"""What the quantized formats have in common."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from forerun.backends.quantized_weight import CodeSpec, QuantizedWeight, QuantSpec
from forerun.checkpoints.settings import Settings
from forerun.checkpoints.stored import StoredTensor
from forerun.errors import ModelError


class Parts(Protocol):
    """The tensors of one quantized module, by the last part of their names."""

    name: str

    def has(self, part: str) -> bool: ...
    def ignore(self, part: str) -> None: ...
    def floats(self, part: str, *shape: int) -> StoredTensor: ...
    def words(self, part: str, *shape: int) -> StoredTensor: ...


class Scheme(Protocol):
    """A quantized checkpoint format: which modules it covers, and how to unpack them."""

    method: str  # as --quantization spells it
    marker: str  # the part that only a quantized module has

    def covers(self, module: str, by_default: bool) -> bool:
        """Whether the config has this module quantized. Only sizing before a download asks."""

    def quant_spec(self, parts: Parts, outputs: int, inputs: int) -> QuantSpec: ...


def compile_patterns(settings: Settings, key: str, patterns: list[str]) -> list[re.Pattern[str]]:
    try:
        return list(map(re.compile, patterns))
    except (re.error, OverflowError, RecursionError) as error:
        raise ModelError(
            f"In the config.json of {settings.name}, {key} has a bad pattern ({error}); mend it."
        ) from None


@dataclass(frozen=True)
class Grid:
    """A group-wise integer quantization.

    value = scale * (code - zero), with one scale and zero for each group of inputs.
    """

    bits: int
    group_size: int  # -1 for one group
    symmetric: bool
    reordered: bool = False  # a group's inputs are scattered

    @classmethod
    def of(
        cls, settings: Settings, bits_key: str, symmetric: bool, reordered: bool = False
    ) -> "Grid":
        bits, group_size = settings.size(bits_key), settings.size("group_size", -1, low=-1)
        if bits not in (4, 8):
            raise ModelError(f"{settings.name} has {bits}-bit weights; use a 4 or 8-bit version.")
        if group_size not in (-1, 16) and (group_size == 0 or group_size % 32):
            raise ModelError(
                f"{settings.name} has groups of {group_size} weights; use a version with groups "
                "of 16 or of a multiple of 32."
            )
        return cls(bits, group_size, symmetric, reordered and group_size > 0)

    def group(self, inputs: int) -> int:
        return self.group_size if self.group_size > 0 else -(-inputs // 32) * 32

    def groups(self, inputs: int) -> int:
        return -(-inputs // self.group(inputs))

    def words(self, count: int) -> int:
        """The 32-bit words that hold this many codes."""
        return -(-count * self.bits // 32)

    def unpack_columns(self, words: NDArray[Any], count: int) -> NDArray[np.uint8]:
        """Unpacks [rows, words] to [rows, count], each word's low bits first."""
        codes = np.ascontiguousarray(words).view(np.uint8)
        if self.bits == 4:
            pairs = codes.astype("<u2")
            codes = ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)
        return np.asarray(codes[:, :count])

    def unpack_rows(
        self, words: NDArray[Any], count: int, order: Sequence[int] = ()
    ) -> NDArray[np.uint8]:
        """Unpacks [words, columns] to [count, columns]. Field i goes to row `order[i]`."""
        words = np.ascontiguousarray(words)
        codes = np.empty((len(words), 32 // self.bits, words.shape[1]), np.uint8)
        for field, row in enumerate(order or range(32 // self.bits)):
            codes[:, row] = words >> field * self.bits & 2**self.bits - 1
        return codes.reshape(-1, words.shape[1])[:count]

    def quant_spec(
        self,
        name: str,
        inputs: int,
        scale_type: str,
        read: Callable[[], tuple[NDArray[np.uint8], NDArray[Any], NDArray[Any] | None]],
        group_ids: StoredTensor | None = None,
    ) -> QuantSpec:
        """A matrix on this grid, yet to be read.

        `read` gives codes [outputs, inputs], then scales and zeros [outputs, groups].
        """
        group, centre = self.group(inputs), 2 ** (self.bits - 1)

        def disagrees(what: str) -> ModelError:
            return ModelError(
                f"The {what} of {name} disagree with the quantization config; check that the "
                "weights and config.json belong together."
            )

        def read_codes() -> QuantizedWeight:
            codes, scales, zeros = read()
            scales = scales.astype(np.float32)
            offsets = permutation = None
            if zeros is not None and not self.symmetric:
                offsets = scales * (centre - zeros.astype(np.float32))
            elif zeros is not None and np.any(zeros != centre):
                raise disagrees("zero points")
            if group_ids is not None:
                ids = np.asarray(group_ids.read())
                if self.reordered:
                    permutation = np.argsort(ids, kind="stable").astype(np.int32)
                    codes, ids = np.take(codes, permutation, axis=1), ids[permutation]
                if np.any(ids != np.arange(inputs) // group):
                    raise disagrees("group indices")
            return QuantizedWeight(codes, scales, offsets, permutation)

        wide_scales = scale_type != "float16"
        return CodeSpec(
            self.bits, group, read_codes, wide_scales, not self.symmetric, self.reordered
        )
