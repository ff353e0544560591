"""Makes sound calls to every binding, and before each a few with a hostile argument.

usage: python -m support.native_fuzz FIRST_SEED COUNT

Prints each seed as it starts, and at the end how each binding answered, as JSON.
"""

import json
import math
import random
import sys
import warnings
from collections import Counter, defaultdict
from functools import partial

import numpy as np

from forerun import _native
from forerun.backends import ggml_blocks
from forerun.backends.native.machine import allocate

_INTEGERS = [-(2**31), -1, 0, 1, 33, 1025, 2**24 + 1, 2**28 - 1, 2**31 - 1, 2**31, 2**64]
_FLOATS = [math.nan, math.inf, -math.inf, 0.0, -1.0, 1e-45, 3e38]
_CLASSES = [_native.Device, _native.Layout, _native.Matrix, _native.KvCache, _native.Value]
_CLASSES += [_native.StateLayout, _native.StateCache, _native.ChosenGroups]
_STRANGERS = [None, "x", b"", (), 1.5, *(kind.__new__(kind) for kind in _CLASSES)]


def misaligned(array):
    room = np.zeros(array.nbytes + 1, np.uint8)[1:]
    room[:] = np.frombuffer(array.tobytes(), np.uint8)
    return room.view(array.dtype).reshape(array.shape)


class Fuzzer:
    def __init__(self, seed, outcomes):
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.outcomes = outcomes
        self.made = defaultdict(list)  # by type; hostile calls that succeed add their odd results

    def spoil(self, value):
        """Something like the value, but wrong."""
        choose = self.random.choice
        if self.random.random() < 0.1:
            return choose(_STRANGERS)
        if isinstance(value, int):
            return choose([choose(_INTEGERS), value + 1, value - 1, value * 2])
        if isinstance(value, float):
            return choose(_FLOATS)
        if isinstance(value, np.ndarray):
            return self.spoil_array(value)
        if isinstance(value, list | tuple) and value:
            if self.random.random() < 0.25:
                return choose([value[:-1], value * 2, value[::-1], []])
            return self.spoil_one(value)
        return choose(self.made[type(value)] or _STRANGERS)

    def spoil_one(self, values):
        at = self.random.randrange(len(values))
        return [*values[:at], self.spoil(values[at]), *values[at + 1 :]]

    def spoil_array(self, array):
        wrong = array.copy()
        if self.random.random() < 0.5:
            extremes = _FLOATS if array.dtype.kind == "f" else _INTEGERS[:-2]
            some = self.numbers.random(array.shape) < self.random.choice([0.1, 1])
            wrong[some] = np.array(self.random.choice(extremes)).astype(array.dtype)
            return wrong
        wrong.flags.writeable = False
        shapes = [array[:-1], array[..., :-1], array[:0], array[None], array[::-1], array.T]
        return self.random.choice(
            [
                *(shape.copy() for shape in shapes),
                array[::-1],
                array.astype(np.int64),
                misaligned(array),
                wrong,
            ]
        )

    def call(self, name, function, *arguments):
        for _ in range(4):
            try:
                self.keep(function(*self.spoil_one(arguments)))
            except (TypeError, ValueError):
                self.outcomes[name]["refused"] += 1
        result = self.keep(function(*arguments))
        self.outcomes[name]["answered"] += 1
        return result

    def keep(self, result):
        self.made[type(result)].append(result)
        return result

    def make(self, kind, *arguments):
        return self.call(f"{kind.__name__}.__init__", kind, *arguments)

    def method(self, owner, name, *arguments):
        """Unbound, so that the owner too is spoilt."""
        kind = type(owner)
        return self.call(f"{kind.__name__}.{name}", getattr(kind, name), owner, *arguments)

    def size(self, most):
        return self.random.randint(1, most)

    def floats(self, *shape):
        return self.numbers.normal(size=shape).astype(np.float32)

    def flip(self):
        return self.random.random() < 0.5

    def maybe(self, values):
        return values if self.flip() else []

    def matrix(self, outputs, inputs):
        self.shapes.append((self.new_matrix(outputs, inputs), outputs, inputs))
        return self.shapes[-1][0]

    def adapter(self):
        kind, rank = self.random.choice(["float16", "float32"]), self.size(40)
        updates = []
        for matrix, outputs, inputs in self.random.sample(self.shapes, len(self.shapes) // 2):
            factors = self.floats(rank, inputs), self.floats(outputs, rank)
            updates.append((matrix, *(own.astype(kind).view(np.uint8) for own in factors), 0.5))
        return self.make(_native.PackedAdapter, self.device, _native.Format[kind], updates)

    def new_matrix(self, outputs, inputs):
        if self.random.random() < 0.3:
            return self.block_matrix(self.random.choice(ggml_blocks.TYPES), outputs, inputs)
        names = ["float32", "float16", "bfloat16", "int8", "int4", "int4_k", "fp8"]
        form = _native.Format[self.random.choice(names)]
        if form.name == "fp8" or (form.name in ("int8", "int4") and self.flip()):
            return self.coded_matrix(form, outputs, inputs)
        layout = self.make(_native.Layout, form, outputs, inputs, 32, False, False, self.flip())
        matrix = self.make(_native.Matrix, layout, np.zeros(layout.bytes, np.uint8))
        source = self.floats(outputs, inputs).view(np.uint8)
        self.method(matrix, "pack_floats", self.device, source, _native.Format.float32, None)
        return matrix

    def coded_matrix(self, form, outputs, inputs):
        group, wide_scales, has_offsets = self.random.choice([16, 32, 96]), self.flip(), self.flip()
        if form.name == "fp8":
            group, has_offsets = max(group, 32), False
        layout = self.make(_native.Layout, form, outputs, inputs, group, wide_scales, has_offsets)
        order = self.numbers.permutation(inputs).astype(np.int32) if self.flip() else None
        matrix = self.make(_native.Matrix, layout, np.zeros(layout.bytes, np.uint8), order)
        codes = self.numbers.integers(256, size=(outputs, inputs), dtype=np.uint8)
        runs = math.ceil(inputs / group)
        scales = (self.floats(outputs, runs) * 8).round() / 8
        self.method(
            matrix, "pack_codes", self.device, codes, scales, scales if has_offsets else None
        )
        return matrix

    def block_matrix(self, block_type, outputs, inputs):
        size, block_bytes = ggml_blocks.sizes_of(block_type)
        form, has_factors = _native.Format[block_type.lower()], self.flip()
        options = 32, False, False, False, has_factors
        layout = self.make(_native.Layout, form, outputs, inputs, *options)
        matrix = self.make(_native.Matrix, layout, np.zeros(layout.bytes, np.uint8))
        shape = outputs, math.ceil(inputs / size) * block_bytes
        blocks = self.numbers.integers(256, size=shape, dtype=np.uint8) & 0xBB  # finite scales
        factors = self.floats(outputs) if has_factors else None
        grid = ggml_blocks.grid_of(block_type)
        self.method(matrix, "pack_blocks", self.device, blocks, factors, grid)
        return matrix

    def cache(self, heads, dim):
        self.block_size = self.random.choice([1, 5, 16, 24, 64])
        self.blocks = 300 // self.block_size + 1
        kind = self.random.choice(list(_native.KvType))
        layout = self.make(_native.KvLayout, kind, 2, heads, dim, self.block_size)
        memory = np.zeros(self.method(layout, "bytes", self.blocks), np.uint8)
        return self.make(_native.KvCache, layout, self.blocks, memory)

    def record(self, program):
        """Whatever a hostile call manages to record is run too."""
        record = partial(self.method, program)
        width, heads, dim = self.size(50), self.size(2), 2 * self.size(12)
        activation = self.random.choice(list(_native.Activation))
        given = self.keep(program.input(width))
        x = record("add", given, record("embed", self.matrix(20, width)))
        x = record("add", x, record("embed_positions", self.matrix(340, width), 2))
        x = record(
            "normalize",
            x,
            [1.0] * width,
            [0.5] * width,
            1e-5,
            self.flip(),
            self.random.choice([0, 1]),
        )
        widths = [heads * dim * self.size(4), heads * dim, heads * dim, 4]
        layers = [(self.matrix(size, width), [0.5] * size) for size in widths]
        queries, keys, values, scores = map(self.keep, record("linears", x, layers, self.flip()))
        keys = record("rotate", keys, record("rotary_angles", [0.5] * (dim // 2), 1.0), dim)
        self.kv = self.cache(heads, dim)
        window, softcap = self.random.choice([0, 1, 20]), self.random.choice([0.0, 5.0])
        options = 1, 0.2, window, softcap, 0, 1, self.maybe([0.5] * (widths[0] // dim))
        mixed = record("attention", queries, keys, values, self.kv, *options)
        mixed = record("attention", mixed, None, None, self.kv, *options)
        mixed = self.sparse_attention(record, mixed, dim)
        parts = [(self.matrix(self.size(40), mixed.width // 2), []) for _ in range(2)]
        mixed = record("head_linears", mixed, parts, self.flip())
        mixed = record("gate", record("slice", x, 0, 1), mixed, activation)
        mixed = self.stateful_layers(record, record("scale_by_position", mixed, 0.1, 7), activation)
        mixed = self.sketched_linear(record, mixed)
        y = self.experts(record, x, scores, activation)
        y = record("gate", record("activate", y, activation), record("scale", x, 0.5), activation)
        return given, record("slice", record("concatenate", [y, mixed]), 1, width)

    def sketched_linear(self, record, x):
        x, outputs = record("concatenate", [x] * 8), self.size(70)
        signs = self.numbers.integers(2**32, size=128 * x.width, dtype=np.uint32)
        coordinates = self.numbers.integers(-128, 128, size=4096 * 16, dtype=np.int8)
        sketch = signs, coordinates, self.floats(4096 + 16), self.floats(18 * x.width)
        layer = self.matrix(outputs, x.width), self.maybe([0.5] * outputs)
        return record("sketched_linear", x, layer, *sketch, 8, self.size(99), self.flip())

    def sparse_attention(self, record, x, dim):
        """Over a latent, which is its own value. The index keys lie in another layer."""
        kind = self.random.choice(list(_native.KvType))
        layout = self.make(_native.KvLayout, kind, 2, 1, dim, self.block_size, False)
        memory = np.zeros(layout.bytes(self.blocks), np.uint8)
        cache = self.make(_native.KvCache, layout, self.blocks, memory)
        keys = record("slice", x, 0, dim)
        chosen = record("choose_groups", x, keys, cache, 0, 0, self.size(5), self.size(9), 0)
        mixed = record("attention", x, keys, None, cache, 1, 0.2, 0, 0.0, 0, 0, [], chosen)
        gates = record("signed_sqrt", record("dots", x, mixed, 2))
        return record("gate", gates, mixed, _native.Activation.sigmoid)

    def experts(self, record, x, scores, activation):
        width, inner = x.width, self.size(40)
        gate, up = ((self.matrix(inner, width), self.maybe([0.5] * inner)) for _ in range(2))
        down = self.matrix(width, inner), self.maybe([0.5] * width)
        gate = gate if self.flip() else None
        by_expert = self.maybe(self.floats(4).tolist())
        routing = self.size(2), True, self.flip(), by_expert, 2, self.size(2), 1e-6, by_expert
        activation = (7.0, 1.7) if gate and self.flip() else activation
        members = [(gate, up, down)] * 4
        return record("experts", x, scores, members, routing, activation, self.flip())

    def stateful_layers(self, record, x, activation):
        taps, key_dim, value_dim, delta_rule = (
            self.size(5),
            self.size(20),
            self.size(70),
            self.flip(),
        )
        convolutions = [(3, 1), (x.width, taps - 1)]
        recurrences = [(1, 2, 3, True), (4, key_dim, value_dim, delta_rule)]
        layout = self.make(_native.StateLayout, convolutions, recurrences)
        memory = allocate(self.method(layout, "bytes", 9, 27))
        self.states = self.make(_native.StateCache, layout, 9, 27, memory)
        weights, bias = self.floats(taps * x.width).tolist(), self.maybe([0.5] * x.width)
        x = record("convolve", x, self.states, 1, weights, bias, activation)
        widths = 2 * key_dim, 2 * key_dim, 4 * value_dim, 4
        picks = (self.random.choices(range(x.width), k=width) for width in widths)
        *inputs, steps = (record("select", x, columns) for columns in picks)
        options = self.flip(), [-0.5] * 4, [0.1] * 4, self.maybe([1.0] * 4), 0.0, 9.0
        return record(
            "recur", *inputs, steps, steps if delta_rule else None, self.states, 1, options
        )

    def span(self, number):
        rows, start = self.size(9), self.random.choice([1, self.size(280), 250])
        certain = self.size(rows + 1) - 1
        earlier = range(max(1, start - self.size(4)), start)
        parents = [self.random.randrange(max(0, index - 30), index) for index in earlier]
        parents += range(start - 1, start + certain - 1)
        parents += [self.random.randrange(start - 1, start + row) for row in range(certain, rows)]
        tables = [self.numbers.permutation(self.blocks).tolist() for _ in range(2)]
        saves = [(self.size(certain + 1) - 1, 3 + number), (certain, 6 + number)]
        states = self.random.choice([-1, number]), saves, self.random.choice([-1, 9 * number])
        tokens = self.random.choices(range(20), k=rows)
        return tokens, start, tables, self.maybe(parents), self.size(9), states

    def use_a_program(self):
        other = self.make(_native.Program, self.device)
        self.call("Program.finish", _finish_new_program, self.device, 3, [0])
        self.method(other, "input", self.size(50))
        program = _native.Program(self.device, True)
        self.shapes = []
        given, result = self.record(program)
        program.finish([result])
        spans = [self.span(number) for number in range(self.size(3))]
        adapters = self.random.choices([self.adapter(), self.adapter(), None], k=len(spans))
        rows = sum(len(span[0]) for span in spans)
        arrays = [self.floats(rows, given.stride)], [self.floats(rows, result.stride)]
        try:
            self.method(program, "run", rows, spans, *arrays, self.maybe(adapters))
        except ValueError:  # an operation that a hostile call recorded suits no such pass
            self.outcomes["Program.run"]["refused"] += 1
        self.method(program, "take_profile")
        self.method(self.kv, "gather", spans[0][2][1], [40, 43, 299], 39)
        path = self.random.choices(range(27), k=self.size(6) - 1)
        self.method(self.states, "replay", self.device, self.size(3) - 2, self.size(2) - 1, path)

    def sample(self):
        logits = self.floats(self.size(200))
        ids = self.numbers.integers(len(logits), size=9, dtype=np.int32)
        allowed = self.numbers.integers(2**32, size=self.size(8), dtype=np.uint32)
        edits = (allowed, ids[:2], ids, self.floats(9), ids, 4, 1.2, 0.1, 0.1)
        filters = tuple(map(self.random.choice, [(0.0, 0.8), (0, 5), (1.0, 0.9), (0.0, 0.05)]))
        shared = self.device, logits, edits if self.flip() else None, filters
        self.call("sample", _native.sample, *shared, 7, 3, self.size(4))
        self.call("probabilities", _native.probabilities, *shared, logits.copy())
        self.call("logprobs", _native.logprobs, self.device, logits, int(ids[0]), 3)

    def run(self):
        isa = self.random.choice(_native.supported_isas())
        self.device = self.make(_native.Device, isa, self.size(2))
        self.method(self.device, "stream", np.zeros(1 << 20, np.uint8), True)
        self.use_a_program()
        for _ in range(10):
            self.sample()


def _finish_new_program(device, width, picks):
    """A program can be finished only once, so each attempt gets its own."""
    program = _native.Program(device)
    given = program.input(width)
    values = {0: program.scale(given, 2.0), 1: given}
    program.finish([values.get(pick, pick) for pick in picks])


if __name__ == "__main__":
    warnings.simplefilter("ignore", RuntimeWarning)  # nanobind's, about uninitialized objects
    first, count = map(int, sys.argv[1:])
    outcomes = defaultdict(Counter)
    for seed in range(first, first + count):
        print("seed", seed, flush=True)
        Fuzzer(seed, outcomes).run()
    print(json.dumps(outcomes))
