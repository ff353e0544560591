"""Records `Ops` calls as a native program, and runs that program on numpy arrays."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun.backends.backend import Span
from forerun.backends.native.adapter import embedding_updates, packed_adapter
from forerun.backends.native.cache import NativeKvCache
from forerun.backends.native.weights import PackedWeights
from forerun.backends.ops import (
    Activation,
    Attention,
    ClampedSwiglu,
    Convolution,
    Experts,
    Indexer,
    Linear,
    Matrix,
    NgramTable,
    Norm,
    Ops,
    Recurrence,
    Rotary,
)
from forerun.backends.pass_counts import PassCounts
from forerun.backends.sketch import Sketch, exact_outputs, read_inputs


class Symbol:
    """Stands for a tensor during recording. It has no values and no row count to branch on."""

    def __init__(self, value: _native.Value) -> None:
        self.value = value

    def _refuse(self, *_: object) -> Any:
        raise TypeError("A model is recorded once, so it cannot look at values or row counts.")

    __bool__ = __len__ = __iter__ = __getitem__ = __float__ = __eq__ = __lt__ = __gt__ = _refuse


def _floats(vector: NDArray[np.float32] | None) -> list[float]:
    return [] if vector is None else list(vector.ravel().tolist())


def _value(symbol: Symbol | None) -> _native.Value | None:
    return None if symbol is None else symbol.value


def _tokens_of(spans: Sequence[Span]) -> list[int]:
    return [token for span in spans for token in span.tokens]


class Recorder:
    """Implements `Ops` by appending each call to a native program."""

    def __init__(
        self,
        device: _native.Device,
        program: _native.Program,
        weights: PackedWeights,
        cache: NativeKvCache | None,
    ) -> None:
        self._device = device
        self._program = program
        self._weights = weights
        self._cache = cache
        self._angles: dict[Rotary, _native.Value] = {}
        # For each table that stayed in its file: how to read it, and the input that takes the rows.
        self.lookups: list[tuple[Callable[[Sequence[Span]], NDArray[Any]], _native.Value]] = []

    def embed(self, table: Matrix) -> Symbol:
        if read_rows := table.read_rows:
            return self._look_up(lambda spans: read_rows(_tokens_of(spans)), table.inputs)
        return Symbol(self._program.embed(self._weights.matrices[table]))

    def embed_positions(self, table: Matrix, offset: int = 0) -> Symbol:
        return Symbol(self._program.embed_positions(self._weights.matrices[table], offset))

    def embed_ngrams(self, table: NgramTable) -> Symbol:
        """The ids come from a program of their own, which runs first and keeps only that state."""

        def last_ids(ops: Ops, ids: Symbol) -> list[Symbol]:
            return [ops.convolve(ids, table.history)]

        history = NativeProgram(self._device, last_ids, self._weights, self._cache, [table.size])

        def read(spans: Sequence[Span]) -> NDArray[np.float32]:
            [ids] = history(spans, np.array(_tokens_of(spans), np.float32)[:, None] + 1)
            return table.read(ids.astype(np.int64) - 1)

        return self._look_up(read, table.width)

    def linear(self, x: Symbol, layer: Linear) -> Symbol:
        return self.linears(x, layer)[0]

    def linears(self, x: Symbol, *layers: Linear) -> list[Symbol]:
        packed = [self._packed(layer.matrix, layer.bias) for layer in layers]
        return list(map(Symbol, self._program.linears(x.value, packed, self._weights.exact)))

    def head_linears(self, x: Symbol, layers: Sequence[Linear]) -> Symbol:
        packed = [self._packed(layer.matrix, layer.bias) for layer in layers]
        return Symbol(self._program.head_linears(x.value, packed, self._weights.exact))

    def sketched_linear(self, x: Symbol, layer: Linear, sketch: Sketch) -> Symbol:
        """`linear` for each row's largest outputs, with estimates of the others."""
        packed = self._packed(layer.matrix, layer.bias)
        options = read_inputs(layer.matrix), exact_outputs(layer.matrix), self._weights.exact
        return Symbol(self._program.sketched_linear(x.value, packed, *sketch, *options))

    def experts(self, x: Symbol, scores: Symbol, experts: Experts) -> Symbol:
        def packed(at: int, part: int, matrix: Matrix) -> tuple[_native.Matrix, list[float]]:
            return self._packed(matrix, experts.biases[part][at] if experts.biases else None)

        members = [
            (packed(at, 0, gate) if gate else None, packed(at, 1, up), packed(at, 2, down))
            for at, (gate, up, down) in enumerate(experts.members)
        ]
        routing = (
            experts.active,
            experts.renormalize,
            experts.scoring == "sigmoid",
            _floats(experts.selection_bias),
            experts.groups,
            experts.active_groups,
            experts.epsilon,
            _floats(experts.scales),
        )
        given = experts.activation
        activation = given if isinstance(given, ClampedSwiglu) else _native.Activation[given]
        exact = self._weights.exact
        return Symbol(
            self._program.experts(x.value, scores.value, members, routing, activation, exact)
        )

    def norm(self, x: Symbol, norm: Norm) -> Symbol:
        options = _floats(norm.gain), _floats(norm.bias), norm.epsilon, norm.centred, norm.group
        return Symbol(self._program.normalize(x.value, *options))

    def rotate(self, x: Symbol, rotary: Rotary) -> Symbol:
        if rotary not in self._angles:
            frequencies = _floats(rotary.frequencies)
            self._angles[rotary] = self._program.rotary_angles(frequencies, rotary.scale)
        return Symbol(self._program.rotate(x.value, self._angles[rotary], rotary.head_dim))

    def scale_by_position(self, x: Symbol, strength: float, period: int) -> Symbol:
        return Symbol(self._program.scale_by_position(x.value, strength, period))

    def attend(
        self,
        queries: Symbol,
        keys: Symbol | None,
        values: Symbol | None,
        attention: Attention,
        chosen: _native.ChosenGroups | None = None,
    ) -> Symbol:
        assert self._cache
        pool, table, layer = self._cache.spec.places[attention.layer]
        inputs = queries.value, _value(keys), _value(values), self._cache.pools[pool], layer
        options = attention.scale, attention.window, attention.softcap, attention.first_position
        sinks = _floats(attention.sinks)
        in_block = attention.causal, attention.window_from_start
        return Symbol(self._program.attention(*inputs, *options, table, sinks, chosen, *in_block))

    def attend_sparsely(
        self,
        queries: Symbol,
        keys: Symbol,
        values: Symbol,
        index_queries: Symbol,
        index_keys: Symbol,
        attention: Attention,
        indexer: Indexer,
    ) -> Symbol:
        assert self._cache
        pool, table, layer = self._cache.spec.places[indexer.layer]
        inputs = index_queries.value, index_keys.value, self._cache.pools[pool], layer, table
        groups = indexer.group, indexer.groups, attention.first_position
        chosen = self._program.choose_groups(*inputs, *groups)
        return self.attend(queries, keys, values, attention, chosen)

    def convolve(self, x: Symbol, convolution: Convolution) -> Symbol:
        assert self._cache
        state = self._cache.states, self._cache.number_of(convolution.state)
        weights, bias = _floats(convolution.weights), _floats(convolution.bias)
        activation = _native.Activation[convolution.activation]
        return Symbol(self._program.convolve(x.value, *state, weights, bias, activation))

    def recur(
        self,
        queries: Symbol,
        keys: Symbol,
        values: Symbol,
        steps: Symbol,
        betas: Symbol | None,
        recurrence: Recurrence,
    ) -> Symbol:
        assert self._cache
        inputs = queries.value, keys.value, values.value, steps.value, _value(betas)
        state = self._cache.states, self._cache.number_of(recurrence.state)
        by_head = _floats(recurrence.rates), _floats(recurrence.step_bias), _floats(recurrence.skip)
        options = recurrence.state.tiled, *by_head, *recurrence.step_limits
        return Symbol(self._program.recur(*inputs, *state, options))

    def activate(self, x: Symbol, activation: Activation) -> Symbol:
        return Symbol(self._program.activate(x.value, _native.Activation[activation]))

    def gate(self, gates: Symbol, x: Symbol, activation: Activation) -> Symbol:
        return Symbol(self._program.gate(gates.value, x.value, _native.Activation[activation]))

    def dots(self, a: Symbol, b: Symbol, runs: int) -> Symbol:
        return Symbol(self._program.dots(a.value, b.value, runs))

    def signed_sqrt(self, x: Symbol) -> Symbol:
        return Symbol(self._program.signed_sqrt(x.value))

    def add(self, a: Symbol, b: Symbol) -> Symbol:
        return Symbol(self._program.add(a.value, b.value))

    def scale(self, x: Symbol, factor: float) -> Symbol:
        return Symbol(self._program.scale(x.value, factor))

    def concatenate(self, *parts: Symbol) -> Symbol:
        return Symbol(self._program.concatenate([part.value for part in parts]))

    def select(self, x: Symbol, columns: NDArray[np.int32]) -> Symbol:
        return Symbol(self._program.select(x.value, columns.tolist()))

    def split(self, x: Symbol, *widths: int) -> list[Symbol]:
        return [
            Symbol(self._program.slice(x.value, end - width, width))
            for width, end in zip(widths, accumulate(widths), strict=True)
        ]

    def _look_up(self, read: Callable[[Sequence[Span]], NDArray[Any]], width: int) -> Symbol:
        self.lookups.append((read, self._program.input(width)))
        return Symbol(self.lookups[-1][1])

    def _packed(
        self, matrix: Matrix, bias: NDArray[np.float32] | None
    ) -> tuple[_native.Matrix, list[float]]:
        return self._weights.matrices[matrix], _floats(bias)


class _AdaptedRecorder(Recorder):
    """Records for spans with adapters. The products find their own updates during a pass."""

    def embed(self, table: Matrix) -> Symbol:
        updates = self._look_up(partial(embedding_updates, table), table.inputs)
        return self.add(super().embed(table), updates)


class NativeProgram:
    """A `Program` that is recorded once, and replayed in C++ without the GIL.

    Passes with adapters get a recording of their own, so that the others pay nothing for them.
    """

    def __init__(
        self,
        device: _native.Device,
        function: Callable[..., Sequence[Symbol]],
        weights: PackedWeights,
        cache: NativeKvCache | None,
        input_widths: Sequence[int],
        takes_adapters: bool = False,
    ) -> None:
        self._weights = weights
        self._record = partial(NativeProgram, device, function, weights, cache, input_widths)
        self._pack = partial(packed_adapter, device, weights)
        self._adapted: NativeProgram | None = None
        self._program = _native.Program(device, takes_adapters)
        self._inputs = [self._program.input(width) for width in input_widths]
        kind = _AdaptedRecorder if takes_adapters else Recorder
        recorder = kind(device, self._program, weights, cache)
        ops: Ops = recorder
        results = [result.value for result in function(ops, *map(Symbol, self._inputs))]
        self._outputs = [self._program.concatenate([x]) if x.is_view else x for x in results]
        self._lookups = [read for read, _ in recorder.lookups]
        self._inputs += [value for _, value in recorder.lookups]
        self._program.finish(self._outputs)
        self.last_pass = PassCounts()

    def __call__(self, spans: Sequence[Span], *inputs: NDArray[np.float32]) -> list[Any]:
        program, adapters = self, []
        if any(span.adapter for span in spans):
            program = self._adapted = self._adapted or self._record(takes_adapters=True)
            adapters = [self._pack(span.adapter) if span.adapter else None for span in spans]
        outputs, self.last_pass = program._run(spans, inputs, adapters)
        return outputs

    def take_profile(self) -> dict[str, float]:
        seconds = Counter[str]()
        for program in filter(None, (self, self._adapted)):
            seconds.update(program._program.take_profile())
        return dict(seconds)

    def _run(
        self,
        spans: Sequence[Span],
        inputs: tuple[NDArray[np.float32], ...],
        adapters: Sequence[_native.PackedAdapter | None],
    ) -> tuple[list[Any], PassCounts]:
        rows = len(inputs[0]) if inputs else sum(len(span.tokens) for span in spans)
        inputs += tuple(read(spans) for read in self._lookups)
        padded_inputs = [np.zeros((rows, value.stride), np.float32) for value in self._inputs]
        for padded, value, given in zip(padded_inputs, self._inputs, inputs, strict=True):
            padded[:, : value.width] = given
        outputs = [np.empty((rows, value.stride), np.float32) for value in self._outputs]
        self._weights.check_unchanged()  # reading a file that was cut short kills the process
        fields = [span[:-1] for span in spans]  # all but the adapter
        counts = PassCounts(*self._program.run(rows, fields, padded_inputs, outputs, adapters))
        self._weights.check_unchanged()
        results = [out[:, : value.width] for out, value in zip(outputs, self._outputs, strict=True)]
        return results, counts
