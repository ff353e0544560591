"""Runs a model's Python once a pass."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from forerun.backends.backend import Span
from forerun.backends.torch.adapter import with_adapters
from forerun.backends.torch.batch import Batch
from forerun.backends.torch.cache import TorchKvCache
from forerun.backends.torch.ops import PlainOps
from forerun.backends.torch.states import replay_plainly
from forerun.backends.torch.weights import TorchWeights

Function = Callable[..., Sequence[Tensor]]


class PlainProgram:
    """A `Program` that runs the model's Python eagerly on `PlainOps`."""

    def __init__(
        self, function: Function, weights: TorchWeights, cache: TorchKvCache | None
    ) -> None:
        self._function = function
        self._weights = weights
        self._cache = cache
        if cache:
            cache.states.replayer = replay_plainly

    @torch.inference_mode()
    def __call__(self, spans: Sequence[Span], *inputs: Tensor) -> list[Tensor]:
        device, cache = self._weights.device, self._cache
        ops = with_adapters(PlainOps(self._weights, Batch(spans, cache, device), cache), spans)
        return list(self._function(ops, *(torch.as_tensor(x, device=device) for x in inputs)))

    def take_profile(self) -> dict[str, float]:
        return {}
