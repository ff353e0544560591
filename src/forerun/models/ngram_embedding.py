"""Qwen4's table of hashed n-grams. It has tens of gigabytes, so it stays in its files."""

from collections.abc import Callable
from functools import cache
from itertools import count, takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.backends.ops import NgramTable
from forerun.checkpoints.stored import StoredTensor
from forerun.checkpoints.weight_reader import WeightReader
from forerun.errors import ModelError
from forerun.models.model import ModelConfig

_Ids = NDArray[np.int64]
_LONGEST_NGRAM = 8


def read_ngram_table(
    config: ModelConfig, weights: WeightReader, name: str, layer: int
) -> NgramTable:
    """Each length of n-gram from 2 up has several heads, and each head its own run of rows."""
    size = config.size("ngram_size", 3, low=2, high=_LONGEST_NGRAM)
    heads = (size - 1) * config.size("heads_per_ngram", 8, high=1024)
    width = config.size("ple_embed_dim", config.size("hidden_size"))
    if width % heads:
        raise ModelError(f"The ple_embed_dim of {config.name} is no multiple of {heads} heads.")

    def constants(part: str, length: int) -> _Ids:
        return np.array(weights.tensor(f"{name}.{part}", length, types=("int64",)).read(), np.int64)

    multipliers = constants("layer_multipliers", size)
    moduli = constants("ngram_heads_vocab_sizes", heads)
    offsets = constants("ngram_heads_offsets", heads)
    end_of_text = _end_of_text(config)
    table = _ShardedTable(weights, f"{name}.ngram_embedding", width // heads)
    fits = (moduli > 0) & (offsets >= 0) & (moduli <= table.rows - offsets)
    if weights.has(f"{name}.layer_multipliers") and not fits.all():  # an outline has no tensors
        raise ModelError(
            f"{config.name} holds {table.rows} rows of its n-gram table, which do not fit its "
            "hashes; use a checkpoint that has the whole table."
        )

    def read(ids: _Ids) -> NDArray[np.float32]:
        recent = ids[:, ::-1].copy()  # the row's own token first
        # An n-gram reaches back neither past the start nor past the end of an earlier text.
        is_border = (recent[:, 1:] < 0) | (recent[:, 1:] == end_of_text)
        recent[:, 1:][np.logical_or.accumulate(is_border, axis=1)] = end_of_text
        hashes = np.bitwise_xor.accumulate(recent * multipliers, axis=1)[:, 1:]
        rows = hashes.repeat(heads // (size - 1), axis=1) % moduli + offsets
        return table.read(rows.ravel()).reshape(len(ids), width)

    return NgramTable(layer, size, width, read)


def _end_of_text(config: ModelConfig) -> int:
    ids = config.raw("eos_token_id")
    first = ids[0] if isinstance(ids, list) and ids else ids
    return config.with_values(eos_token_id=first).size("eos_token_id", low=0)


class _ShardedTable:
    """A matrix that is stored whole or as shard_0, shard_1 and so on, and read by row."""

    def __init__(self, weights: WeightReader, name: str, width: int) -> None:
        names = list(takewhile(weights.has, (f"{name}.shard_{at}.weight" for at in count())))
        names = names or list(filter(weights.has, [f"{name}.weight"]))
        shards = [weights.tensor(name, *weights.shape_of(name)[:1], width) for name in names]
        self._readers = list(map(_row_reader, shards))
        self._starts = np.cumsum([0, *(shard.shape[0] for shard in shards)])
        self._width = width
        self.rows = int(self._starts[-1])

    def read(self, rows: _Ids) -> NDArray[np.float32]:
        found = np.empty((len(rows), self._width), np.float32)
        shards = np.searchsorted(self._starts, rows, "right") - 1
        for shard in np.unique(shards):
            own = shards == shard
            found[own] = self._readers[shard]((rows[own] - self._starts[shard]).tolist())
        return found


def _row_reader(tensor: StoredTensor) -> Callable[[list[int]], NDArray[Any]]:
    mapped = cache(tensor.read)
    return tensor.read_rows or (lambda rows: mapped()[rows])
