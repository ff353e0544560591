"""The sequences that wait to run, in one line for each caller."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator

from forerun.core.sequence import Sequence


class WaitingQueue:
    """Callers stand in order of arrival, and so do each caller's sequences."""

    def __init__(self) -> None:
        self._lines: OrderedDict[Hashable, OrderedDict[Sequence, None]] = OrderedDict()
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Sequence]:
        return (sequence for line in self._lines.values() for sequence in line)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._lines.get(sequence.caller, ())

    def heads(self) -> list[Sequence]:
        """Each caller's next sequence."""
        return [next(iter(line)) for line in self._lines.values()]

    def head_of(self, caller: Hashable) -> Sequence | None:
        return next(iter(self._lines.get(caller, ())), None)

    def append(self, sequence: Sequence) -> None:
        self._lines.setdefault(sequence.caller, OrderedDict())[sequence] = None
        self._count += 1

    def prepend(self, sequence: Sequence) -> None:
        """Puts a preempted sequence, and its caller, before all others."""
        self.append(sequence)
        self._lines[sequence.caller].move_to_end(sequence, last=False)
        self._lines.move_to_end(sequence.caller, last=False)

    def remove(self, sequence: Sequence) -> None:
        line = self._lines[sequence.caller]
        del line[sequence]
        self._count -= 1
        if not line:
            del self._lines[sequence.caller]
