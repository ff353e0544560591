"""What new heads are made from: the target's own matrices, and linear fits to its states."""

from collections.abc import Iterable, Iterator
from math import sqrt
from typing import Any, NamedTuple

import torch
from torch import Tensor

from forerun.backends.torch.weights import to_tensor
from forerun.models.model import Model
from forerun.training.data_loader import DataLoader
from forerun.training.training_batch import TrainingBatch

# Both are shares of the mean variance.
_RIDGE = 0.05
_WHITENING_FLOOR = 0.03
_ROWS_A_DIMENSION = 64


class InitialHeads(NamedTuple):
    """The config and tensors of heads, in memory and in a published layout."""

    config: dict[str, Any]
    tensors: dict[str, Tensor]


class Material:
    """The inputs for initializing heads: the target's tables, its states and seeded noise."""

    def __init__(
        self,
        base: Model,
        aux_layers: tuple[int, ...],
        data_loader: DataLoader,
        draft_vocab_size: int,
        seed: int,
    ) -> None:
        self.embedding, self.head = (
            to_tensor(matrix.read(), data_loader.device).float()
            for matrix in (base.embedding, base.head.matrix)
        )
        # The commonest tokens. Among unseen ones low ids go first: BPE merged them earlier.
        self.token_ids = data_loader.commonest[:draft_vocab_size].sort().values
        self.aux_layers = aux_layers
        self.max_length = base.max_length
        self._data_loader = data_loader
        self._rng = torch.Generator().manual_seed(seed)

    def batches(self) -> Iterator[TrainingBatch]:
        """A sample of the features, always the same."""
        return self._data_loader.sample(_ROWS_A_DIMENSION * self.head.shape[1])

    def noise(self, *shape: int) -> Tensor:
        """A random matrix that keeps the size of its inputs."""
        return torch.randn(shape, generator=self._rng).to(self.head.device) / sqrt(shape[-1])

    def zeros(self, *shape: int) -> Tensor:
        return self.head.new_zeros(shape)


class Whitened(NamedTuple):
    """A table whose rows have mean 0, and about unit variance in every direction.

    A model's own tables are far from that, and gradient steps are slow on them. As an LM head,
    `rows` turns `state @ to_state` into the same distribution as the table makes of `state`.
    """

    rows: Tensor
    to_state: Tensor


def whiten(table: Tensor, token_ids: Tensor) -> Whitened:
    centred = table - table[token_ids].mean(0)
    sample = centred[token_ids]
    variances, axes = torch.linalg.eigh(sample.T @ sample / len(sample))
    sizes = (variances + _WHITENING_FLOOR * variances.mean()).sqrt()
    return Whitened(centred @ (axes / sizes @ axes.T), axes * sizes @ axes.T)


def normed(x: Tensor) -> Tensor:
    return torch.nn.functional.rms_norm(x, x.shape[-1:], eps=1e-6)


def fit(pairs: Iterable[tuple[Tensor, Tensor]], has_bias: bool = True) -> tuple[Tensor, Tensor]:
    """Ridge regression over batches of (x, y). Returns the weight and the bias."""
    gram: Any = 0
    cross: Any = 0
    for x, y in pairs:
        x = torch.nn.functional.pad(x, (0, 1), value=1.0)
        gram, cross = gram + x.T @ x, cross + x.T @ y
    count = gram[-1, -1].clamp(min=1)
    gram, cross = gram.double() / count, cross.double() / count
    variances = gram.diagonal()[:-1] - gram[-1, :-1] ** 2
    # Few rows for each input call for more caution.
    gram.diagonal()[:-1] += (_RIDGE + len(gram) / count) * (variances + 1e-3 * variances.mean())
    gram.diagonal().add_(1e-6)
    if not has_bias:
        gram[-1, :-1] = gram[:-1, -1] = cross[-1] = 0
    solution = torch.linalg.solve(gram, cross).T.float()
    return solution[:, :-1], solution[:, -1]
