"""The block ids of one storage, with their reference counts and the prefix cache's index."""

from collections import OrderedDict
from collections.abc import Callable, Hashable


class BlockPool:
    """A set of blocks of one size. One that nobody holds keeps its contents for the prefix cache
    until its room is needed."""

    def __init__(self, count: int, on_reuse: Callable[[int], None] | None = None) -> None:
        """Makes `count` empty blocks. `on_reuse` is told of each that `take` hands out."""
        self.count = count
        self._on_reuse = on_reuse
        # Is told of each block that leaves the prefix cache, while it still has its contents.
        self.on_eviction: Callable[[int], None] = lambda block: None
        self._key_of: dict[int, Hashable] = {}
        self.reset()

    def reset(self) -> None:
        """Forgets all references and all contents."""
        for block in self._key_of:
            self.on_eviction(block)
        self.ref_counts = [0] * self.count
        # Used as a stack, so that memory which was touched before is used again first.
        self._empty = list(reversed(range(self.count)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # cached and unheld, oldest first
        self.cached: dict[Hashable, int] = {}  # blocks by the key of their contents
        self._key_of = {}

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._evictable)

    def take(self) -> int:
        """A block to write to. If none is empty, the least recently used is evicted."""
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._evictable.popitem(last=False)
            self.on_eviction(block)
            del self.cached[self._key_of.pop(block)]
        self.ref_counts[block] = 1
        if self._on_reuse:
            self._on_reuse(block)
        return block

    def share(self, key: Hashable) -> int:
        """Takes one more reference to the cached block with these contents, and returns it."""
        block = self.cached[key]
        self._evictable.pop(block, None)
        self.ref_counts[block] += 1
        return block

    def free(self, block: int) -> None:
        """Drops one reference."""
        self.ref_counts[block] -= 1
        if self.ref_counts[block]:
            return
        if block in self._key_of:
            self._evictable[block] = None
        else:
            self._empty.append(block)

    def cache_block(self, block: int, key: Hashable) -> None:
        """Offers a full block of committed tokens to later prompts, unless they have its twin."""
        if key not in self.cached:
            self.cached[key] = block
            self._key_of[block] = key

    def is_private(self, block: int) -> bool:
        """Whether the block has one holder and is not cached, so it may be overwritten."""
        return self.ref_counts[block] == 1 and block not in self._key_of

    def touch(self, key: Hashable) -> None:
        """Makes these contents, if they are cached, the last to be evicted."""
        if key in self.cached:
            self.free(self.share(key))

    def forget(self, key: Hashable) -> None:
        """Takes these contents out of the prefix cache, if they are still in it."""
        if (block := self.cached.pop(key, None)) is not None:
            self.on_eviction(block)
            del self._key_of[block]
            if block in self._evictable:
                del self._evictable[block]
                self._empty.append(block)
