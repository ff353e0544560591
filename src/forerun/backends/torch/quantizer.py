"""Rounds floats to int8 or int4 on their own device, by the native backend's method."""

import torch
from torch import Tensor
from torch.nn import functional

GROUP = 32
_LARGEST_FACTOR = 16
_MOST_SAMPLED_OUTPUTS = 1024
# int4 tries putting a group's largest weight at each of these codes.
_INT4_REACHES = (-8.0, -7.0, -7.5, -8.5, -9.0)


def balance_of(weights: Tensor) -> Tensor:
    """Each input's root mean square weight, relative to the matrix's and kept within bounds."""
    stride = -(-len(weights) // _MOST_SAMPLED_OUTPUTS)
    squares = weights[::stride].float().square().sum(0)
    relative = (squares / squares.mean()).sqrt().nan_to_num(1.0, 1.0)
    return relative.clamp(1 / _LARGEST_FACTOR, _LARGEST_FACTOR)


def quantize(weights: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Codes [outputs, whole groups of inputs] and float16 scales [outputs, groups]."""
    groups = functional.pad(weights, (0, -weights.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
    middle = 2 ** (bits - 1)

    def rounded(scales: Tensor) -> Tensor:
        return torch.div(groups, scales).nan_to_num_(0, 0, 0).round_().clamp_(-middle, middle - 1)

    peaks = groups.gather(-1, groups.abs().argmax(-1, keepdim=True))
    scales = peaks / (middle - 1)
    if bits == 4:
        best_fit = torch.zeros_like(scales)
        for reach in _INT4_REACHES:
            codes = rounded(peaks / reach)
            overlap = (codes * groups).sum(-1, keepdim=True)
            fitted = overlap / codes.square().sum(-1, keepdim=True).clamp_(min=1)
            fit = fitted * overlap  # by how much the least-squares scale lowers the squared error
            scales, best_fit = fitted.where(fit > best_fit, scales), best_fit.maximum(fit)
    limits = torch.finfo(torch.float16)
    scales = scales.clamp(limits.min, limits.max).half()
    return (rounded(scales) + middle).to(torch.uint8).flatten(1), scales[..., 0]
