"""A shared amount, such as bytes or places in a queue, of which each request claims a part."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager


class Quota:
    """A capacity that requests share through claims.

    An owner's claims of at most `small` may go past the capacity until they hold `reserve`
    together, so that neither large claims nor other owners can shut them out. Only the event loop
    touches a quota.
    """

    def __init__(self, capacity: int, small: int = 0, reserve: int = 0) -> None:
        self.capacity = capacity
        self.held = 0
        self._small = small
        self._reserve = reserve
        self._held_by_small: Counter[str] = Counter()  # by owner

    @contextmanager
    def claim(self, owner: str = "") -> Iterator["QuotaClaim"]:
        """Yields a claim of size 0, which is released when the block ends."""
        claim = QuotaClaim(self, owner)
        try:
            yield claim
        finally:
            claim.resize(0)

    def _admits(self, owner: str, old: int, new: int) -> bool:
        others = self.held - old
        if new <= old or not others or others + new <= self.capacity:
            return True
        return new <= self._small and self._held_by_small[owner] - old + new <= self._reserve

    def _replace(self, owner: str, old: int, new: int) -> None:
        self.held += new - old
        self._held_by_small[owner] += new * (new <= self._small) - old * (old <= self._small)


class QuotaClaim:
    """The part of a `Quota` that one request holds."""

    def __init__(self, quota: Quota, owner: str) -> None:
        self.size = 0
        self._quota = quota
        self._owner = owner

    def try_resize(self, size: int) -> bool:
        """Resizes the claim if there is room, and says whether there was.

        A lone claim always fits.
        """
        if has_room := self._quota._admits(self._owner, self.size, size):
            self.resize(size)
        return has_room

    def resize(self, size: int) -> None:
        """Records what is held, whether or not there is room."""
        self._quota._replace(self._owner, self.size, size)
        self.size = size
