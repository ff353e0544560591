"""The native backend's pages of KV and slots of states (csrc/core/{kv,state}_cache.h)."""

from collections.abc import Sequence

from forerun import _native
from forerun.backends.backend import Precision
from forerun.backends.cache_spec import CacheSize, CacheSpec, ConvState, KvShape, RecurrentState
from forerun.backends.cache_views import View
from forerun.backends.native.machine import allocate
from forerun.errors import ModelError

_SLAB_BLOCKS = 16  # kSlabBlocks


class NativeKvCache:
    """Implements `KvCache` and `LocalKvCache`."""

    def __init__(
        self,
        device: _native.Device,
        spec: CacheSpec,
        block_size: int,
        precision: Precision,
        size: CacheSize,
    ) -> None:
        self._device = device
        self.spec = spec
        self.pools, self._slabs = [], []
        for shape, blocks in zip(spec.pages, size.pages, strict=True):
            pages = kv_layout(shape, block_size, precision)
            memory = allocate(pages.bytes(blocks))
            self.pools.append(_native.KvCache(pages, blocks, memory))
            parts = shape.heads * (1 + shape.has_values)
            page_bytes = pages.block_bytes // (shape.layers * parts)
            self._slabs.append(memory.reshape(-1, shape.layers, parts, _SLAB_BLOCKS, page_bytes))
        layout, counts = state_layout(spec), (size.state_slots, size.log_rows)
        memory = allocate(layout.bytes(*counts))
        self.states = _native.StateCache(layout, *counts, memory)
        slots, slot_bytes = size.state_slots, layout.bytes(1, 0)
        self._slots = memory[: slots * slot_bytes].reshape(slots, slot_bytes)

    def page(self, pool: int, block: int, /) -> View:
        return self._slabs[pool][block // _SLAB_BLOCKS, :, :, block % _SLAB_BLOCKS]

    def slot(self, slot: int, /) -> list[View]:
        return [self._slots[slot]]

    def number_of(self, state: ConvState | RecurrentState) -> int:
        """A state's place among those of its kind."""
        return [own for own in self.spec.states if type(own) is type(state)].index(state)

    def gather(
        self, pool: int, block_table: Sequence[int], sources: Sequence[int], start: int, /
    ) -> None:
        self.pools[pool].gather(block_table, sources, start)

    def replay(self, source: int, target: int, log_rows: Sequence[int], /) -> None:
        self.states.replay(self._device, source, target, log_rows)


def kv_layout(shape: KvShape, block_size: int, precision: Precision) -> _native.KvLayout:
    # float16 rather than bfloat16: keys and values need its three extra bits more than the range.
    float_type = "float32" if precision.exact else "float16"
    kv_type = _native.KvType["int8" if precision.int8_kv else float_type]
    try:
        sizes = shape.layers, shape.heads, shape.head_dim, block_size
        return _native.KvLayout(kv_type, *sizes, shape.has_values)
    except ValueError as error:
        raise ModelError(
            f"The native backend cannot run {shape.layers} layers of {shape.heads} KV heads of "
            f"size {shape.head_dim} ({error}); use backend torch."
        ) from None


def state_layout(spec: CacheSpec) -> _native.StateLayout:
    convolutions = [(own.width, own.rows) for own in spec.states if isinstance(own, ConvState)]
    recurrences = [
        (own.heads, own.key_dim, own.value_dim, own.delta_rule)
        for own in spec.states
        if isinstance(own, RecurrentState)
    ]
    try:
        return _native.StateLayout(convolutions, recurrences)
    except ValueError as error:
        raise ModelError(
            f"The native backend cannot keep this model's states ({error}); use backend torch."
        ) from None
