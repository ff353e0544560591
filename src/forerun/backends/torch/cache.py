"""The pages of KV, and the slots and log of states."""

import copy
from collections.abc import Sequence

import torch

from forerun.backends.backend import Precision
from forerun.backends.cache_spec import CacheSize, CacheSpec
from forerun.backends.torch.states import StateStore
from forerun.backends.torch.transfer import upload


def kv_type(precision: Precision) -> torch.dtype:
    # float16 rather than bfloat16: keys and values need its three extra bits more than the range.
    return torch.float32 if precision.exact else torch.float16


class TorchKvCache:
    """Implements `KvCache` and `LocalKvCache`."""

    def __init__(
        self,
        spec: CacheSpec,
        block_size: int,
        dtype: torch.dtype,
        size: CacheSize,
        device: torch.device,
    ) -> None:
        self.spec = spec
        self.block_size = block_size
        self._dtype, self._device = dtype, device
        self._allocate(size.pages)
        self.states = StateStore(spec.states, size.state_slots, size.log_rows, device)

    def scratch(self, tokens: int, state_slots: int) -> "TorchKvCache":
        """Another cache of this kind for trial passes, with room for so many tokens."""
        other = copy.copy(self)
        other._allocate([-(-tokens // self.block_size)] * len(self.pools))
        other.states = StateStore(
            self.spec.states, state_slots, tokens, self._device, overlaid=True
        )
        other.states.replayer = self.states.replayer
        return other

    def gather(
        self, pool: int, block_table: Sequence[int], sources: Sequence[int], start: int, /
    ) -> None:
        size, slots = self.block_size, self.pools[pool]
        moves = [
            [block_table[index // size] * size + index % size for index in move]
            for move in enumerate(sources, start)
            if move[0] != move[1]
        ]
        if moves:
            to, origin = upload(torch.tensor(moves), self._device).T
            slots.index_copy_(2, to, slots.index_select(2, origin))

    def replay(self, source: int, target: int, log_rows: Sequence[int], /) -> None:
        self.states.replay(source, target, log_rows)

    def page(self, pool: int, block: int, /) -> torch.Tensor:
        return self.pools[pool].narrow(2, block * self.block_size, self.block_size)

    def slot(self, slot: int, /) -> list[torch.Tensor]:
        return [group.slots[:, slot] for group in self.states.groups.values()]

    def _allocate(self, pages: Sequence[int]) -> None:
        self.pages = pages
        # Keys, then any values. No slot is read before it is written, so none need be cleared.
        self.pools = [
            torch.empty(
                (
                    shape.layers,
                    1 + shape.has_values,
                    count * self.block_size,
                    shape.heads,
                    shape.head_dim,
                ),
                dtype=self._dtype,
                device=self._device,
            )
            for shape, count in zip(self.spec.pages, pages, strict=True)
        ]
        # By the model's layer. Layers of different tables share memory, but never a block.
        # Where the pages hold keys alone, those are the values too.
        self.layers = {
            layer: (self.pools[pool][at, 0], self.pools[pool][at, -1])
            for layer, (pool, _, at) in self.spec.places.items()
        }
