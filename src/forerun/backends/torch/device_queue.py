"""Implements `DeviceQueue`: works out all that a step needs on the device, and reads it at once."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from forerun.backends.backend import Backend
from forerun.backends.readout import MetadataOf, Readout, RowLogprobs, Wanted
from forerun.backends.sampling import Ranking, SamplingMetadata
from forerun.backends.torch import sampling, transfer
from forerun.backends.torch.pending import PendingToken


class TorchQueue:
    """Sampling for whole batches. `gumbel_max` is plain PyTorch's, or a kernel."""

    def __init__(self, backend: Backend, device: torch.device) -> None:
        self.runs_behind = device.type == "cuda"
        self._backend = backend
        self.gumbel_max: sampling.GumbelMax = sampling.gumbel_max

    def read_out(self, logits: Tensor, metadata_of: MetadataOf, wanted: Wanted) -> Readout:
        metadatas = list(map(metadata_of, range(len(logits))))
        if not (wanted.top or wanted.logprobs):
            parts = [self._leaders(logits, metadatas, 1)[:, :2]]
        else:
            best = self._best(logits, wanted.top)
            is_plain = not any(each.edits or each.filters.temperature for each in metadatas)
            leaders = best if is_plain else self._leaders(logits, metadatas, 1)
            parts = [leaders[:, :2], best]
            if wanted.logprobs:
                parts.append(sampling.logits_and_ranks(logits, leaders[:, 0].long()))
        return _TableReadout(self._backend, logits, metadatas, wanted, torch.cat(parts, 1))

    def logprobs(self, logits: Tensor, tokens: Sequence[int], count: int) -> list[RowLogprobs]:
        if not 0 <= min(tokens) <= max(tokens) < logits.shape[1]:
            raise ValueError("a token id lies outside the vocabulary")
        own = sampling.logits_and_ranks(logits, transfer.upload(np.array(tokens), logits.device))
        table = transfer.download(torch.cat([self._best(logits, count), own], 1))
        return [sampling.logprobs(row, count) for row in table.tolist()]

    def sample_later(
        self, logits: Tensor | list[Tensor], metadatas: Sequence[SamplingMetadata], count: int
    ) -> list[int]:
        table = self._leaders(
            torch.stack(logits) if isinstance(logits, list) else logits, metadatas, count
        )
        return [
            PendingToken.at(table, row, metadata.filters.temperature)
            for row, metadata in enumerate(metadatas)
        ]

    def rankings(self, pending: Sequence[int]) -> list[Ranking]:
        tokens = cast(Sequence[PendingToken], pending)
        tables = {id(token.table): token.table for token in tokens}
        starts = dict(zip(tables, np.cumsum([0, *map(len, tables.values())]), strict=False))
        rows = transfer.download(torch.cat(list(tables.values()))).tolist()
        return [
            sampling.ranking(rows[starts[id(token.table)] + token.row], token.temperature)
            for token in tokens
        ]

    def take(self, rows: Tensor, index: list[int]) -> Tensor:
        return rows[transfer.device_index(index, rows.device)]

    def _leaders(self, logits: Tensor, metadatas: Sequence[SamplingMetadata], count: int) -> Tensor:
        return self.gumbel_max(sampling.candidates(logits, metadatas), metadatas, count)

    def _best(self, logits: Tensor, count: int) -> Tensor:
        """The leaders of the unedited logits. It takes two for their total to be worked out."""
        return self.gumbel_max(logits, (), max(2, count))


class _TableReadout(Readout):
    """A readout from one table, which is read when first needed.

    Each row holds the sample and its score and then, if wanted, the leaders of the unedited logits,
    and the sample's logit and rank.
    """

    def __init__(
        self,
        backend: Backend,
        logits: Tensor,
        metadatas: list[SamplingMetadata],
        wanted: Wanted,
        table: Tensor,
    ) -> None:
        super().__init__(backend, logits, metadatas.__getitem__)
        self._wanted = wanted
        self._on_device = table
        self._download = transfer.download_later(table)
        self._table: list[list[float]] = []

    def pending(self) -> list[int]:
        return [PendingToken.at(self._on_device, row) for row in range(len(self._on_device))]

    def wait(self) -> None:
        self._table = self._table or self._download().tolist()

    def _row(self, row: int) -> list[float]:
        self.wait()
        return self._table[row]

    def sample(self, row: int) -> int | None:
        token, score = self._row(row)[:2]
        is_valid = sampling.is_sample(score, self._metadata_of(row).filters.temperature)
        return int(token) if is_valid else None

    def best(self, row: int, count: int) -> Ranking:
        if count > self._wanted.top:
            return super().best(row, count)
        leaders = self._row(row)[2 : -2 if self._wanted.logprobs else None]
        return sampling.ranking(leaders, 0.0)[:count]

    def logprobs(self, row: int, token: int, count: int) -> RowLogprobs:
        if not self._wanted.logprobs or count > self._wanted.top or token != self.sample(row):
            return super().logprobs(row, token, count)
        return sampling.logprobs(self._row(row)[2:], count)
