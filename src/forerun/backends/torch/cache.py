"""The paged KV cache."""

from collections.abc import Sequence

import torch

from forerun.backends.backend import Precision
from forerun.backends.cache_spec import CacheSpec
from forerun.backends.torch.transfer import upload


def kv_type(precision: Precision) -> torch.dtype:
    # float16 rather than bfloat16: keys and values need its three extra bits more than the range.
    return torch.float32 if precision.exact else torch.float16


class TorchKvCache:
    """Implements `KvCache`."""

    def __init__(
        self,
        spec: CacheSpec,
        block_size: int,
        dtype: torch.dtype,
        blocks: int,
        device: torch.device,
    ) -> None:
        self.spec = spec
        self.block_size = block_size
        self.blocks = blocks
        # Keys, then values. No slot is read before it is written, so none need be cleared.
        shape = spec.page
        size = shape.layers, 2, blocks * block_size, shape.heads, shape.head_dim
        self.slots = torch.empty(size, dtype=dtype, device=device)
        # By the model's layer. Layers of different tables share memory, but never a block.
        self.layers = [(self.slots[layer, 0], self.slots[layer, 1]) for _, layer in spec.places]

    def scratch(self, slots: int) -> "TorchKvCache":
        """Another cache of this kind, with room for so many tokens."""
        blocks, kind = -(-slots // self.block_size), self.slots
        return TorchKvCache(self.spec, self.block_size, kind.dtype, blocks, kind.device)

    def gather(self, block_table: Sequence[int], sources: Sequence[int], start: int, /) -> None:
        size = self.block_size
        moves = [
            [block_table[index // size] * size + index % size for index in move]
            for move in enumerate(sources, start)
            if move[0] != move[1]
        ]
        if moves:
            to, origin = upload(torch.tensor(moves), self.slots.device).T
            self.slots.index_copy_(2, to, self.slots.index_select(2, origin))
