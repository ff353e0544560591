"""Records `Ops` calls as a native program, and runs that program on numpy arrays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun.backends.backend import Span
from forerun.backends.cache_spec import CacheSpec
from forerun.backends.native.weights import PackedWeights
from forerun.backends.ops import Activation, Attention, Experts, Linear, Matrix, Norm, Ops, Rotary


@dataclass(frozen=True)
class NativeKvCache:
    """Implements `KvCache`."""

    spec: CacheSpec
    pools: Sequence[_native.KvCache]

    def gather(
        self, pool: int, block_table: Sequence[int], sources: Sequence[int], start: int, /
    ) -> None:
        self.pools[pool].gather(block_table, sources, start)


class Symbol:
    """Stands for a tensor during recording. It has no values and no row count to branch on."""

    def __init__(self, value: _native.Value) -> None:
        self.value = value

    def _refuse(self, *_: object) -> Any:
        raise TypeError("A model is recorded once, so it cannot look at values or row counts.")

    __bool__ = __len__ = __iter__ = __getitem__ = __float__ = __eq__ = __lt__ = __gt__ = _refuse


def _floats(vector: NDArray[np.float32] | None) -> list[float]:
    return [] if vector is None else list(vector.tolist())


class Recorder:
    """Implements `Ops`."""

    def __init__(
        self, program: _native.Program, weights: PackedWeights, cache: NativeKvCache | None
    ) -> None:
        self._program = program
        self._weights = weights
        self._cache = cache
        self._angles: dict[Rotary, _native.Value] = {}

    def embed(self, table: Matrix) -> Symbol:
        return Symbol(self._program.embed(self._weights.matrices[table]))

    def embed_positions(self, table: Matrix, offset: int = 0) -> Symbol:
        return Symbol(self._program.embed_positions(self._weights.matrices[table], offset))

    def linear(self, x: Symbol, layer: Linear) -> Symbol:
        return self.linears(x, layer)[0]

    def linears(self, x: Symbol, *layers: Linear) -> list[Symbol]:
        packed = [(self._weights.matrices[layer.matrix], _floats(layer.bias)) for layer in layers]
        return list(map(Symbol, self._program.linears(x.value, packed, self._weights.exact)))

    def experts(self, x: Symbol, scores: Symbol, experts: Experts) -> Symbol:
        packed = self._weights.matrices
        members = [(packed[gate], packed[up], packed[down]) for gate, up, down in experts.members]
        options = experts.active, experts.renormalize, _native.Activation[experts.activation]
        return Symbol(
            self._program.experts(x.value, scores.value, members, *options, self._weights.exact)
        )

    def norm(self, x: Symbol, norm: Norm) -> Symbol:
        gain, bias = _floats(norm.gain), _floats(norm.bias)
        return Symbol(self._program.normalize(x.value, gain, bias, norm.epsilon, norm.centred))

    def rotate(self, x: Symbol, rotary: Rotary) -> Symbol:
        if rotary not in self._angles:
            frequencies = _floats(rotary.frequencies)
            self._angles[rotary] = self._program.rotary_angles(frequencies, rotary.scale)
        return Symbol(self._program.rotate(x.value, self._angles[rotary], rotary.head_dim))

    def attend(self, queries: Symbol, keys: Symbol, values: Symbol, attention: Attention) -> Symbol:
        assert self._cache
        pool, table, layer = self._cache.spec.places[attention.layer]
        inputs = queries.value, keys.value, values.value, self._cache.pools[pool], layer
        options = attention.scale, attention.window, attention.softcap, attention.first_position
        return Symbol(self._program.attention(*inputs, *options, table))

    def activate(self, x: Symbol, activation: Activation) -> Symbol:
        return Symbol(self._program.activate(x.value, _native.Activation[activation]))

    def gate(self, gates: Symbol, x: Symbol, activation: Activation) -> Symbol:
        return Symbol(self._program.gate(gates.value, x.value, _native.Activation[activation]))

    def add(self, a: Symbol, b: Symbol) -> Symbol:
        return Symbol(self._program.add(a.value, b.value))

    def scale(self, x: Symbol, factor: float) -> Symbol:
        return Symbol(self._program.scale(x.value, factor))

    def concatenate(self, *parts: Symbol) -> Symbol:
        return Symbol(self._program.concatenate([part.value for part in parts]))

    def split(self, x: Symbol, *widths: int) -> list[Symbol]:
        return [
            Symbol(self._program.slice(x.value, end - width, width))
            for width, end in zip(widths, accumulate(widths), strict=True)
        ]


class NativeProgram:
    def __init__(
        self,
        device: _native.Device,
        function: Callable[..., Sequence[Symbol]],
        weights: PackedWeights,
        cache: NativeKvCache | None,
        input_widths: Sequence[int],
    ) -> None:
        self._program = _native.Program(device)
        self._inputs = [self._program.input(width) for width in input_widths]
        ops: Ops = Recorder(self._program, weights, cache)
        self._outputs = [result.value for result in function(ops, *map(Symbol, self._inputs))]
        self._program.finish(self._outputs)

    def __call__(self, spans: Sequence[Span], *inputs: NDArray[np.float32]) -> list[Any]:
        rows = len(inputs[0]) if inputs else sum(len(span.tokens) for span in spans)
        padded_inputs = [np.zeros((rows, value.stride), np.float32) for value in self._inputs]
        for padded, value, given in zip(padded_inputs, self._inputs, inputs, strict=True):
            padded[:, : value.width] = given
        outputs = [np.empty((rows, value.stride), np.float32) for value in self._outputs]
        self._program.run(rows, [span[:5] for span in spans], padded_inputs, outputs)
        return [out[:, : value.width] for out, value in zip(outputs, self._outputs, strict=True)]

    def take_profile(self) -> dict[str, float]:
        return self._program.take_profile()
