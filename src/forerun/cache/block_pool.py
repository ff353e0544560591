"""KV blocks: who holds them, and which of them can serve another prompt."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence

from forerun.cache.validity import ValidSlots


def extend_hashes(
    hashes: list[bytes], tokens: Sequence[int], length: int, block_size: int, namespace: bytes = b""
) -> None:
    """Adds a hash for each full block of tokens[:length]. Each covers everything before it too."""
    for start in range(len(hashes) * block_size, length - block_size + 1, block_size):
        previous = hashes[-1] if hashes else namespace
        block = array("i", tokens[start : start + block_size]).tobytes()
        hashes.append(hashlib.sha256(previous + block).digest())


class BlockPool:
    """One set of ids serves the target and every drafter. A block that nobody holds keeps its
    contents for the prefix cache until its room is needed."""

    def __init__(self, count: int, block_size: int) -> None:
        self.count = count
        self.block_size = block_size
        self._valid_slots: list[ValidSlots] = []
        self.reset()

    def reset(self) -> None:
        """Forgets all holders and all contents."""
        self.ref_counts = [0] * self.count
        # Used as a stack, so that memory which was touched before is used again first.
        self._empty = list(reversed(range(self.count)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and unheld, oldest first
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    def new_valid_slots(self) -> ValidSlots:
        self._valid_slots.append(ValidSlots(self.count, self.block_size))
        return self._valid_slots[-1]

    def forget_drafters(self) -> None:
        """Keeps the target's cached KV, but makes the drafters read every prompt again."""
        for valid_slots in self._valid_slots:
            for block in self._hash_of:
                valid_slots.clear(block)

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._idle)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def cached_prefix(self, hashes: Sequence[bytes]) -> list[int]:
        blocks = []
        for block_hash in hashes:
            if block_hash not in self._by_hash:
                break
            blocks.append(self._by_hash[block_hash])
        return blocks

    def can_start(self, prefix: list[int], tokens: int) -> bool:
        idle_in_prefix = sum(block in self._idle for block in prefix)
        return self.blocks_for(tokens) - len(prefix) <= self.available - idle_in_prefix

    def start(self, prefix: list[int], tokens: int) -> list[int]:
        """A new block table for so many tokens, which shares the cached prefix."""
        for block in prefix:
            self._idle.pop(block, None)
            self.ref_counts[block] += 1
        table = prefix.copy()
        self.grow(table, tokens)
        return table

    def grow(self, table: list[int], tokens: int) -> int:
        """Adds blocks towards room for so many tokens. Returns the room that the table has."""
        while len(table) * self.block_size < tokens and self.available:
            table.append(self._take())
        return len(table) * self.block_size

    def shrink(self, table: list[int], tokens: int) -> None:
        """Later blocks go first, so they are evicted before the prefix that they depend on."""
        while len(table) > self.blocks_for(tokens):
            block = table.pop()
            self.ref_counts[block] -= 1
            if self.ref_counts[block]:
                continue
            if block in self._hash_of:
                self._idle[block] = None
            else:
                self._empty.append(block)

    def cache_block(self, block: int, block_hash: bytes) -> None:
        """Offers a full block of committed tokens to later prompts."""
        if block_hash not in self._by_hash:
            self._by_hash[block_hash] = block
            self._hash_of[block] = block_hash

    def _take(self) -> int:
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            del self._by_hash[self._hash_of.pop(block)]
        self.ref_counts[block] = 1
        for valid_slots in self._valid_slots:
            valid_slots.clear(block)
        return block
