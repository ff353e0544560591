"""The batches of one round. Each depends only on the seed and its number, so a run can resume."""

import random
from collections.abc import Iterator, Sequence

import torch

from forerun.training.features import Features
from forerun.training.training_batch import TrainingBatch

# A CPU has time for few steps, so they are as small as is efficient.
_ROWS_ON_A_CPU = 384
_ROWS_ON_A_GPU = 2048


class DataLoader:
    """Shuffles the stored samples, epoch by epoch, into batches of about equal rows."""

    def __init__(
        self,
        features: Features,
        indices: Sequence[int],
        vocab_size: int,
        device: torch.device,
        seed: int,
    ) -> None:
        self.device = device
        self._features, self._seed = features, seed
        self._rows = _ROWS_ON_A_CPU if device.type == "cpu" else _ROWS_ON_A_GPU
        self._lengths: dict[int, int] = {}
        counts = torch.zeros(vocab_size, dtype=torch.int64)
        for index in indices:
            tokens = features.tokens(index)
            self._lengths[index] = len(tokens)
            counts[tokens.unique()] += 1
        self.tokens = sum(self._lengths.values())
        # The target's ids, by the number of conversations that use each.
        self.commonest = counts.argsort(descending=True, stable=True).to(device)
        self._batches: list[list[int]] = []
        self._epochs = 0
        self._add_epoch()
        self.steps_an_epoch = len(self._batches)

    def batch(self, number: int) -> TrainingBatch:
        while number >= len(self._batches):
            self._add_epoch()
        return TrainingBatch(
            [self._features.load(index) for index in self._batches[number]], self.device
        )

    def sample(self, rows: int) -> Iterator[TrainingBatch]:
        """The first batches, with at least so many rows if there are as many."""
        return map(self.batch, range(min(self.steps_an_epoch, 1 + rows // self._rows)))

    def _add_epoch(self) -> None:
        order = list(self._lengths)
        random.Random(f"{self._seed} {self._epochs}").shuffle(order)
        self._epochs += 1
        rows = self._rows
        for index in order:
            if rows >= self._rows:
                self._batches.append([])
                rows = 0
            self._batches[-1].append(index)
            rows += self._lengths[index]
