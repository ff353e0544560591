"""The compiled module; see csrc/bindings."""

from collections.abc import Sequence
from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float32]
_Bytes = NDArray[np.uint8]
_Ranking = list[tuple[int, float]]
_Linear = tuple[Matrix, list[float]]

def supported_isas() -> list[str]: ...

class Device:
    def __init__(self, isa: str, threads: int, /) -> None: ...
    def stream(self, memory: _Bytes, prefetch: bool, /) -> int: ...

class Format(Enum):
    float32 = ...
    float16 = ...
    bfloat16 = ...
    int8 = ...
    int4 = ...
    int6 = ...

class Layout:
    bytes: int
    def __init__(
        self,
        format: Format,
        outputs: int,
        inputs: int,
        group: int = 32,
        wide_scales: bool = False,
        has_offsets: bool = False,
        balanced: bool = False,
    ) -> None: ...

class Matrix:
    def __init__(
        self, layout: Layout, memory: _Bytes, permutation: NDArray[np.int32] | None = None
    ) -> None: ...
    def pack_floats(
        self, device: Device, source: _Bytes, format: Format, guide: Matrix | None = None
    ) -> None: ...
    def pack_codes(
        self, device: Device, codes: _Bytes, scales: _Floats, offsets: _Floats | None = None
    ) -> None: ...

class KvType(Enum):
    float32 = ...
    float16 = ...
    int8 = ...

class KvLayout:
    block_bytes: int
    def __init__(
        self,
        type: KvType,
        layers: int,
        heads: int,
        head_dim: int,
        block_size: int,
        has_values: bool = True,
        /,
    ) -> None: ...
    def bytes(self, blocks: int, /) -> int: ...

class KvCache:
    def __init__(self, layout: KvLayout, blocks: int, memory: _Bytes) -> None: ...
    def gather(self, block_table: Sequence[int], sources: Sequence[int], start: int, /) -> None: ...

class StateLayout:
    def __init__(
        self, convolutions: list[tuple[int, int]], recurrences: list[tuple[int, int, int, bool]], /
    ) -> None: ...
    def bytes(self, slots: int, log_rows: int, /) -> int: ...

class StateCache:
    def __init__(
        self, layout: StateLayout, slots: int, log_rows: int, memory: _Bytes, /
    ) -> None: ...
    def replay(
        self, device: Device, source: int, target: int, log_rows: Sequence[int], /
    ) -> None: ...

class Activation(Enum):
    silu = ...
    relu = ...
    gelu = ...
    gelu_tanh = ...
    tanh = ...
    sigmoid = ...
    relu_squared = ...
    identity = ...

class Value:
    width: int
    stride: int
    is_view: bool

class ChosenGroups: ...

class Program:
    def __init__(self, device: Device, /) -> None: ...
    def input(self, width: int, /) -> Value: ...
    def embed(self, table: Matrix, /) -> Value: ...
    def embed_positions(self, table: Matrix, offset: int, /) -> Value: ...
    def experts(
        self,
        x: Value,
        scores: Value,
        members: list[tuple[_Linear | None, _Linear, _Linear]],
        routing: tuple[int, bool, bool, list[float], int, int, float, list[float]],
        activation: Activation | tuple[float, float],
        exact: bool,
        /,
    ) -> Value: ...
    def linears(self, x: Value, layers: list[_Linear], exact: bool, /) -> list[Value]: ...
    def head_linears(self, x: Value, layers: list[_Linear], exact: bool, /) -> Value: ...
    def sketched_linear(
        self,
        x: Value,
        layer: _Linear,
        signs: NDArray[np.uint32],
        coordinates: NDArray[np.int8],
        scales: _Floats,
        vectors: _Floats,
        read_inputs: int,
        exact_outputs: int,
        exact: bool,
        /,
    ) -> Value: ...
    def attention(
        self,
        queries: Value,
        keys: Value | None,
        values: Value | None,
        cache: KvCache,
        layer: int,
        scale: float,
        window: int,
        softcap: float,
        first_position: int,
        table: int,
        sinks: list[float],
        chosen: ChosenGroups | None = None,
        causal: bool = True,
        window_from_start: bool = False,
    ) -> Value: ...
    def choose_groups(
        self,
        queries: Value,
        keys: Value,
        cache: KvCache,
        layer: int,
        table: int,
        size: int,
        count: int,
        first_position: int,
        /,
    ) -> ChosenGroups: ...
    def dots(self, a: Value, b: Value, runs: int, /) -> Value: ...
    def signed_sqrt(self, x: Value, /) -> Value: ...
    def convolve(
        self,
        x: Value,
        cache: StateCache,
        state: int,
        weights: list[float],
        bias: list[float],
        activation: Activation,
        /,
    ) -> Value: ...
    def recur(
        self,
        queries: Value,
        keys: Value,
        values: Value,
        steps: Value,
        betas: Value | None,
        cache: StateCache,
        state: int,
        options: tuple[bool, list[float], list[float], list[float], float, float],
    ) -> Value: ...
    def rotary_angles(self, frequencies: list[float], scale: float, /) -> Value: ...
    def rotate(self, x: Value, angles: Value, head_dim: int, /) -> Value: ...
    def normalize(
        self,
        x: Value,
        gain: list[float],
        bias: list[float],
        epsilon: float,
        centred: bool,
        group: int,
        /,
    ) -> Value: ...
    def activate(self, x: Value, activation: Activation, /) -> Value: ...
    def gate(self, gates: Value, x: Value, activation: Activation, /) -> Value: ...
    def add(self, a: Value, b: Value, /) -> Value: ...
    def scale(self, x: Value, factor: float, /) -> Value: ...
    def scale_by_position(self, x: Value, strength: float, period: int, /) -> Value: ...
    def concatenate(self, parts: list[Value], /) -> Value: ...
    def slice(self, x: Value, start: int, width: int, /) -> Value: ...
    def select(self, x: Value, columns: list[int], /) -> Value: ...
    def finish(self, results: list[Value], /) -> None: ...
    def run(
        self, rows: int, spans: Sequence[Any], inputs: list[Any], outputs: list[Any]
    ) -> tuple[int, int, int]: ...
    def take_profile(self) -> dict[str, float]: ...

def sample(
    device: Device, logits: _Floats, edits: Any, filters: Any, seed: int, position: int, count: int
) -> _Ranking: ...
def probabilities(
    device: Device, logits: _Floats, edits: Any, filters: Any, out: _Floats
) -> None: ...
def logprobs(
    device: Device, logits: _Floats, token: int, count: int, /
) -> tuple[float, int, _Ranking]: ...
