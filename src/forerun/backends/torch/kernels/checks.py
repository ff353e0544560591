"""Start-up checks: the kernels against the plain path, and the graphs against the kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from forerun.backends.backend import Span
from forerun.backends.sampling import PLAIN_GREEDY, SamplingFilters, SamplingMetadata
from forerun.backends.torch import sampling
from forerun.backends.torch.batch import Batch
from forerun.backends.torch.kernels import gumbel_max, layout
from forerun.backends.torch.kernels.program import KernelProgram
from forerun.backends.torch.ops import PlainOps
from forerun.backends.torch.transfer import upload

# Of a result's length. Rounding to 16 bits costs under half of the larger one.
_TOLERANCE = {True: 1e-3, False: 2e-2}
_ROWS = 44
_GRAPH_ROWS = 3
_ROW_COUNTS = (144, 128, 64, 32, 16, 1)


class CheckError(Exception):
    pass


class _ComparingOps:
    """Gives each operation's inputs to both paths, so that no error builds up between them."""

    def __init__(self, ours: PlainOps, plain: PlainOps) -> None:
        self._ours = ours
        self._plain = plain

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def compared(*arguments: Any) -> Any:
            result = getattr(self._ours, name)(*arguments)
            widened = (x.float() if isinstance(x, Tensor) else x for x in arguments)
            expected = _joined(getattr(self._plain, name)(*widened))
            error, size = (_joined(result) - expected).norm(), expected.norm()
            if (
                size.isfinite()
                and not error <= _TOLERANCE[self._ours.weights.precision.exact] * size
            ):
                raise CheckError(f"{name} is off by {error / size:.1%}")
            return result

        return compared


@torch.inference_mode()
def check_kernels(program: KernelProgram) -> None:
    """One pass over a chain that ends in a tree."""
    rows = min(_ROWS, program.limits.positions)
    parents = [max(0, index - 2) for index in range(max(1, rows - 6), rows)]
    ours, batch = _trial(program, _span(program, rows)._replace(parents=parents))
    plain = PlainOps(program.weights, batch, ours.cache)
    program.function(_ComparingOps(ours, plain), *_inputs(program, rows))


@torch.inference_mode()
def keeps_bits(program: KernelProgram) -> bool:
    """Whether a chain's first rows come out the same with each tile shape."""
    counts = [min(rows, program.limits.positions) for rows in _ROW_COUNTS]
    inputs = _inputs(program, max(counts))

    def run(rows: int) -> Tensor:
        ops, _ = _trial(program, _span(program, rows))
        return _joined(list(program.function(ops, *(x[:rows] for x in inputs))))

    longest = run(counts[0])
    return all(_same_bits(run(rows), longest[:rows]) for rows in counts[1:])


@torch.inference_mode()
def check_graphs(program: KernelProgram) -> None:
    """Captures the graphs, and runs one pass before and after. The cache is left as it was."""
    held = [pool[:, :, :_GRAPH_ROWS] for pool in program.cache.pools] if program.cache else []
    rows = min((part.shape[2] for part in held), default=_GRAPH_ROWS)
    saved = [part.clone() for part in held]
    spans, inputs = [_span(program, rows)], _inputs(program, rows)
    try:
        expected = _joined(program(spans, *inputs))
        for part in held:
            part.zero_()
        program.capture()
        if not _same_bits(_joined(program(spans, *inputs)), expected):
            raise CheckError("a graph's result differs from its kernels'")
    finally:
        for part, before in zip(held, saved, strict=True):
            part.copy_(before)


def check_gumbel_max(device: torch.device) -> None:
    logits = _noise(2, 5000, device)
    for metadata in (
        PLAIN_GREEDY,
        SamplingMetadata(None, SamplingFilters(0.8), seed=1, position=2),
    ):
        if (
            gumbel_max.gumbel_max(logits, [metadata] * 2, 4).tokens
            != sampling.gumbel_max(logits, [metadata] * 2, 4).tokens
        ):
            raise CheckError("sampling picks other tokens")


def _trial(program: KernelProgram, span: Span) -> tuple[PlainOps, Batch]:
    """The kernels' operations for the span, over a cache of its own."""
    rows, device = len(span.tokens), program.weights.device
    cache = program.cache.scratch(rows, 0) if program.cache else None
    batch = Batch([span], cache, device)
    ops = program.ops(upload(layout.pack(batch, rows), device), rows)
    ops.cache = cache
    return ops, batch


def _same_bits(a: Tensor, b: Tensor) -> bool:
    return torch.allclose(a, b, rtol=0, atol=0, equal_nan=True)


def _span(program: KernelProgram, rows: int) -> Span:
    """A chain from index 0. A layer reads only what it has just written, so tables can overlap."""
    tables = [range(rows)] * (len(program.cache.spec.tables) if program.cache else 0)
    return Span([(7 + 13 * row) % program.limits.tokens for row in range(rows)], 0, tables)


def _inputs(program: KernelProgram, rows: int) -> list[Tensor]:
    return [_noise(rows, width, program.weights.device) for width in program.input_widths]


def _noise(rows: int, width: int, device: torch.device) -> Tensor:
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(0)).to(device)


def _joined(result: Tensor | list[Tensor]) -> Tensor:
    return (torch.cat(result, -1) if isinstance(result, list) else result).float()
