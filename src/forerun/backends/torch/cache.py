"""The paged KV cache."""

from collections.abc import Sequence

import torch

from forerun.backends.backend import KvShape, Precision
from forerun.backends.torch.transfer import upload


def kv_type(precision: Precision) -> torch.dtype:
    # float16 rather than bfloat16: keys and values need its three extra bits more than the range.
    return torch.float32 if precision.exact else torch.float16


class TorchKvCache:
    def __init__(
        self, shape: KvShape, block_size: int, dtype: torch.dtype, blocks: int, device: torch.device
    ) -> None:
        self.block_size = block_size
        self.blocks = blocks
        # Keys, then values. No slot is read before it is written, so none need be cleared.
        size = shape.layers, 2, blocks * block_size, shape.heads, shape.head_dim
        self.slots = torch.empty(size, dtype=dtype, device=device)
        self.layers = [(keys, values) for keys, values in self.slots]

    def scratch(self, slots: int) -> "TorchKvCache":
        """Another cache of this kind, with room for so many tokens."""
        layers, _, _, heads, head_dim = self.slots.shape
        shape, blocks = KvShape(layers, heads, head_dim), -(-slots // self.block_size)
        return TorchKvCache(shape, self.block_size, self.slots.dtype, blocks, self.slots.device)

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
