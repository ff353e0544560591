"""Start-up checks: the kernels against the plain path, and the graphs against the kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from forerun.backends.backend import Span, StateSlots
from forerun.backends.sampling import PLAIN_GREEDY, SamplingFilters, SamplingMetadata
from forerun.backends.torch import sampling
from forerun.backends.torch.batch import Batch
from forerun.backends.torch.kernels import gumbel_max, layout
from forerun.backends.torch.kernels.program import KernelProgram
from forerun.backends.torch.ops import PlainOps
from forerun.backends.torch.states import StateStore
from forerun.backends.torch.transfer import upload

# Of a result's length. Rounding to 16 bits costs under half of the larger one.
_TOLERANCE = {True: 1e-3, False: 2e-2}
_ROWS = 44
_GRAPH_ROWS = 3
_REPLAYED_ROWS = 3
# A trial starts from the first state slot, which holds noise, and saves to the second.
_SOURCE, _TARGET = 0, 1
_ROW_COUNTS = (144, 128, 64, 32, 16, 1)


class CheckError(Exception):
    """A kernel or a graph has failed a start-up check."""


class _ComparingOps:
    """Gives each operation's inputs to both paths, so that no error builds up between them."""

    def __init__(self, ours: PlainOps, plain: PlainOps) -> None:
        self._ours = ours
        self._plain = plain

    def __getattr__(self, name: str) -> Callable[..., Any]:
        tolerance = _TOLERANCE[self._ours.weights.precision.exact]

        def compared(*arguments: Any) -> Any:
            result = getattr(self._ours, name)(*arguments)
            ours = self._effects(name, arguments, result)
            widened = (x.float() if isinstance(x, Tensor) else x for x in arguments)
            plain = self._effects(name, arguments, getattr(self._plain, name)(*widened))
            for own, expected in zip(ours, plain, strict=True):
                error, size = (own - expected).norm(), expected.norm()
                if size.isfinite() and not error <= tolerance * size:
                    raise CheckError(f"{name} is off by {error / size:.1%}")
            return result

        return compared

    def _effects(self, name: str, arguments: Sequence[Any], result: Any) -> list[Tensor]:
        """An operation's result, and copies of what it has saved and logged."""
        if name not in ("convolve", "recur", "embed_ngrams"):
            return [_joined(result)]
        held = _store_of(self._ours).layers[arguments[-1].state]
        return [_joined(result), held.slots[_TARGET].clone(), held.log.clone()]


@torch.inference_mode()
def check_kernels(program: KernelProgram) -> None:
    """Compares each kernel with the plain path, over a chain that ends in a tree."""
    rows = min(_ROWS, program.facts.positions)
    parents = [max(0, index - 2) for index in range(max(1, rows - 6), rows)]
    parents = parents if program.facts.causal else []
    states = StateSlots(_SOURCE, [(max(1, rows - 8), _TARGET)], log=0)
    ours, batch = _trial(program, _span(program, rows)._replace(parents=parents, states=states))
    plain = PlainOps(program.weights, batch, ours.cache)
    program.function(_ComparingOps(ours, plain), *_inputs(program, rows))


@torch.inference_mode()
def check_replay(program: KernelProgram) -> None:
    """Checks that replaying a chain's logged rows gives the bits of its saved states."""
    if not program.cache or not program.cache.spec.states:
        return
    rows = min(1 + _REPLAYED_ROWS, program.facts.positions)

    def states_after(certain: int) -> Tensor:
        states = StateSlots(_SOURCE, [(certain, _TARGET)], log=0)
        ops, _ = _trial(program, _span(program, rows)._replace(states=states))
        program.function(ops, *_inputs(program, rows))
        store = _store_of(ops)
        # A program may share a cache and leave its states alone, as DFlash2's prefill does.
        if certain < rows and any(log.any() for _, log in store.groups.values()):
            store.replay(_TARGET, _TARGET, range(rows - certain))
        return _joined([group.slots[:, _TARGET].flatten() for group in store.groups.values()])

    if not _same_bits(states_after(rows), states_after(1)):
        raise CheckError("a replayed state differs from a saved one")


@torch.inference_mode()
def keeps_bits(program: KernelProgram) -> bool:
    """Whether a chain's first rows come out the same with each tile shape."""
    if not program.facts.causal:  # they depend on the later rows
        return True
    counts = [min(rows, program.facts.positions) for rows in _ROW_COUNTS]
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
        _fill(held)
        expected = _joined(program(spans, *inputs))
        _fill(held)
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
        ours = gumbel_max.gumbel_max(logits, [metadata] * 2, 4)
        if not torch.allclose(ours, sampling.gumbel_max(logits, [metadata] * 2, 4), 0, 1e-2):
            raise CheckError("sampling picks other tokens")


def _trial(program: KernelProgram, span: Span) -> tuple[PlainOps, Batch]:
    """The kernels' operations for the span, over a cache of its own."""
    rows, device = len(span.tokens), program.weights.device
    cache = program.cache.scratch(rows, _TARGET + 1) if program.cache else None
    _fill(cache.pools if cache else ())
    for slots, log in cache.states.groups.values() if cache else ():
        slots.copy_(_noise(1, slots.numel(), device).view_as(slots))
        log.zero_()
    batch = Batch([span], cache, device)
    ops = program.ops(upload(layout.pack(batch, rows), device), rows)
    ops.cache = cache
    return ops, batch


def _fill(pools: Sequence[Tensor]) -> None:
    """Gives each slot KV that depends on its index alone: a program may read what another wrote."""
    for pool in pools:
        cells = torch.arange(pool[0, 0].numel(), device=pool.device)
        pool.copy_((cells * 97 % 251 / 128 - 1).view(pool.shape[2:]))


def _store_of(ops: PlainOps) -> StateStore:
    assert ops.cache
    return ops.cache.states


def _same_bits(a: Tensor, b: Tensor) -> bool:
    return torch.allclose(a, b, rtol=0, atol=0, equal_nan=True)


def _span(program: KernelProgram, rows: int) -> Span:
    """A chain from index 0, which saves no state. Its tables overlap, so a layer that shares
    another's KV may read a third's. Both sides of a comparison then do."""
    tables = [range(rows)] * (len(program.cache.spec.tables) if program.cache else 0)
    return Span([(7 + 13 * row) % program.facts.tokens for row in range(rows)], 0, tables)


def _inputs(program: KernelProgram, rows: int) -> list[Tensor]:
    return [_noise(rows, width, program.weights.device) for width in program.input_widths]


def _noise(rows: int, width: int, device: torch.device) -> Tensor:
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(0)).to(device)


def _joined(result: Tensor | list[Tensor]) -> Tensor:
    return (torch.cat(result, -1) if isinstance(result, list) else result).float()
