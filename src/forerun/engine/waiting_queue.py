"""The sequences that wait to run, in one queue for each caller."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator

from forerun.core.sequence import Sequence


class WaitingQueue:
    """The scheduler's waiting sequences, grouped by caller.

    Callers stand in order of arrival, and so do each caller's sequences.
    """

    def __init__(self) -> None:
        self._queues: OrderedDict[Hashable, OrderedDict[Sequence, None]] = OrderedDict()
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Sequence]:
        return (sequence for queue in self._queues.values() for sequence in queue)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._queues.get(sequence.caller, ())

    def heads(self) -> list[Sequence]:
        """Each caller's next sequence."""
        return [next(iter(queue)) for queue in self._queues.values()]

    def head_of(self, caller: Hashable) -> Sequence | None:
        return next(iter(self._queues.get(caller, ())), None)

    def append(self, sequence: Sequence) -> None:
        self._queues.setdefault(sequence.caller, OrderedDict())[sequence] = None
        self._count += 1

    def prepend(self, sequence: Sequence) -> None:
        """Puts a preempted sequence, and its caller, before all others."""
        self.append(sequence)
        self._queues[sequence.caller].move_to_end(sequence, last=False)
        self._queues.move_to_end(sequence.caller, last=False)

    def remove(self, sequence: Sequence) -> None:
        queue = self._queues[sequence.caller]
        del queue[sequence]
        self._count -= 1
        if not queue:
            del self._queues[sequence.caller]
