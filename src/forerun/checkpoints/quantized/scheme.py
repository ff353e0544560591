"""What the quantized formats have in common."""

import fnmatch
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from forerun.backends.quantized_weight import CodeSpec, QuantizedWeight
from forerun.checkpoints.settings import Settings
from forerun.checkpoints.stored import StoredTensor
from forerun.errors import ModelError

FLOAT_TYPES = ("float32", "bfloat16", "float16")


class Parts(ABC):
    """The tensors of one quantized module, by the last part of their names."""

    name: str
    # Its name here, and those that it may have in the files and in the config's lists.
    spellings: Sequence[str]

    @abstractmethod
    def stored(self, part: str) -> StoredTensor | None:
        """A look at a tensor, which does not count as using it."""

    @abstractmethod
    def tensor(self, part: str, *shape: int, types: tuple[str, ...]) -> StoredTensor:
        """A tensor that must be there, with this shape and one of these types."""

    @abstractmethod
    def ignore(self, part: str) -> None: ...

    def has(self, part: str) -> bool:
        return self.stored(part) is not None

    def floats(self, part: str, *shape: int) -> StoredTensor:
        return self.tensor(part, *shape, types=FLOAT_TYPES)

    def words(self, part: str, *shape: int) -> StoredTensor:
        return self.tensor(part, *shape, types=("int32",))


class Scheme(Protocol):
    """A quantized checkpoint format: which modules it covers, and how to unpack them."""

    method: str  # as --quantization spells it

    def covers(self, parts: Parts, by_default: bool) -> bool:
        """Whether the config has this module quantized. Only sizing before a download asks."""

    def has_codes(self, parts: Parts) -> bool:
        """Whether the tensors have it quantized."""

    def matrix(self, parts: Parts, outputs: int, inputs: int) -> StoredTensor: ...


@dataclass(frozen=True)
class ModuleList:
    """Modules that a config names by runs of whole words, in which * stands for anything."""

    names: frozenset[str]
    wildcards: re.Pattern[str]

    @classmethod
    def of(cls, settings: Settings, *keys: str) -> "ModuleList":
        entries = [entry for key in keys for entry in settings.items(key, str)]
        wildcards = "|".join(fnmatch.translate(entry) for entry in entries if "*" in entry)
        return cls(frozenset(entries), re.compile(wildcards or "$^"))

    def has(self, parts: Parts) -> bool:
        for name in parts.spellings:
            words = name.split(".")
            runs = (".".join(words[a:b]) for a, b in combinations(range(len(words) + 1), 2))
            if self.wildcards.match(name) or not self.names.isdisjoint(runs):
                return True
        return False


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

    def matrix(
        self,
        name: str,
        outputs: int,
        inputs: int,
        stored_scales: StoredTensor,
        read: Callable[[], tuple[NDArray[np.uint8], NDArray[Any], NDArray[Any] | None]],
        group_ids: StoredTensor | None = None,
    ) -> StoredTensor:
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
            if not np.isfinite(scales).all():
                raise stored_scales.damaged(f"a scale of {name} is not finite")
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

        wide_scales, has_offsets = stored_scales.dtype != "float16", not self.symmetric
        spec = CodeSpec(self.bits, group, read_codes, wide_scales, has_offsets, self.reordered)
        return StoredTensor.quantized(spec, outputs, inputs)
