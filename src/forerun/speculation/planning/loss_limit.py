"""A bound on what speculation can lose while its expectations are wrong."""

from collections.abc import Sequence

from forerun.speculation.stats import DrafterStats

# All are in plain steps. An answer of 32 tokens loses under 2% to the first two together.
_OVERDRAFT = 0.45
_ALLOWANCE = 0.005  # each step, so that a rest ends
_MOST_SAVED = 32.0
_MOST_DEBT = 0.15  # a stall of the machine is no reason for a long rest
# With less room than the first, looking for drafts would eat the allowance and never afford one.
_REST_BELOW, _REST_UNTIL = 0.05, 0.2
# What a request may stake of earlier ones' savings, and if a drafter that pays prefills first.
# With half of the first, runs of misses put drafts to rest so often that 5% of the speed is lost.
_CREDIT, _PREFILL_CREDIT = 1.0, 6.0
_ACCURATE_HITS, _ACCURATE_RATE = 4, 0.5  # of first guesses


class LossLimit:
    """An account of the time that speculation has saved, less all that it has cost.

    The planner acts on expectations, which may be wrong: a fresh engine has yet to learn them, and
    one text is unlike another. So a request may stake only what it has saved itself, and a little
    more where earlier requests have saved much.
    """

    def __init__(self) -> None:
        self.room = _OVERDRAFT  # the plain steps that may yet be lost
        self.rests = False
        self._saved = 0.0
        self._has_trusted = self._is_lent = False
        self._sequences = 1

    @property
    def stake(self) -> float:
        """The loss that one step's draft rows may risk. One miss must not empty a low account."""
        return self.room * (0.25 + 0.1 * self.room)

    def record(self, saved_steps: float, sequences: int) -> None:
        """Records a step's saving over plain decoding, which is negative for a loss."""
        self._sequences = sequences
        self._saved = min(max(self._saved + saved_steps, 0.0), _MOST_SAVED)
        self._set_room(max(self.room + saved_steps, -_MOST_DEBT) + _ALLOWANCE)

    def renew(self, chosen: Sequence[DrafterStats]) -> None:
        """Gives the share of a sequence that has ended to the next. `chosen` are the figures of
        the drafters that the user asked for, which may have to prefill."""
        if any(map(_is_accurate, chosen)):
            credit = _PREFILL_CREDIT
        else:
            may_pay = any(stats.net_seconds >= 0 for stats in chosen)
            credit = min(max(self._saved, _OVERDRAFT), _PREFILL_CREDIT if may_pay else _CREDIT)
        self._set_room(self.room + (credit - self.room) / self._sequences)

    def trust(self, stats: DrafterStats) -> None:
        """Adds to the account, once, when a drafter turns out to be accurate. Where rows are dear
        only its long drafts pay, and it could never earn the room for those."""
        if not self._has_trusted and _is_accurate(stats):
            self._has_trusted = True
            self._set_room(self.room + _PREFILL_CREDIT)

    def lend_for_trial(self, is_due: bool) -> None:
        """Adds to the account while a drafter is due to be judged without having been tried."""
        if is_due != self._is_lent:
            self._is_lent = is_due
            repaid = max(self.room - _PREFILL_CREDIT, _OVERDRAFT)
            self._set_room(self.room + _PREFILL_CREDIT if is_due else repaid)

    def _set_room(self, room: float) -> None:
        self.room = min(room, _MOST_SAVED)
        self.rests = room < (_REST_UNTIL if self.rests else _REST_BELOW)


def _is_accurate(stats: DrafterStats) -> bool:
    return stats.right_first_choices >= max(_ACCURATE_HITS, _ACCURATE_RATE * stats.first_choices)
