"""Divides a run between generating data and training.

A run is a series of rounds. Each generates until its share is used or the disk cap is reached,
trains on that text, and deletes it. Most runs have one round.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

# More passes over the same text would only memorise it.
_MOST_EPOCHS = 6


@dataclass
class TrainingState:
    """Where a run stands. With the weights, this is a checkpoint."""

    seconds: float = 0.0
    loading_seconds: float = 0.0  # that the engine takes to start
    tokens: int = 0  # written in the rounds so far
    steps: int = 0
    done: float = 0.0  # the share of the learning, which sets the learning rate
    # Of the current round:
    first_index: int = 0
    first_step: int = 0
    first_second: float = 0.0
    goal: float | None = None  # what `done` will be at its end; None while it generates


class Schedule(Protocol):
    """Decides when a round stops generating, and how far its training goes."""

    def may_start(self, index: int) -> bool:
        """Whether the run has a conversation of this number."""

    def generation_is_over(self, progress: TrainingState) -> bool: ...

    def goal(self, progress: TrainingState, next_index: int) -> float: ...

    def after_step(self, progress: TrainingState, seconds: float, steps_an_epoch: int) -> float:
        """The new value of `done`, when a step has taken so long. It may lower the goal."""


@dataclass(frozen=True)
class ByCounts:
    """A schedule of fixed numbers of conversations and steps.

    No clock has a say, so the result is always the same.
    """

    conversations: int
    steps: int

    def may_start(self, index: int) -> bool:
        return index < self.conversations

    def generation_is_over(self, progress: TrainingState) -> bool:
        return False

    def goal(self, progress: TrainingState, next_index: int) -> float:
        return next_index / self.conversations

    def after_step(self, progress: TrainingState, seconds: float, steps_an_epoch: int) -> float:
        return progress.steps / self.steps


@dataclass(frozen=True)
class ByTime:
    """A schedule that fits the run into a time budget."""

    clock: Callable[[], float]  # seconds since the run began, over all its sittings
    end: float
    generation_share: float

    def may_start(self, index: int) -> bool:
        return True

    def generation_is_over(self, progress: TrainingState) -> bool:
        return self._round_end(progress) >= self.end

    def goal(self, progress: TrainingState, next_index: int) -> float:
        return self._share(self._round_end(progress))

    def after_step(self, progress: TrainingState, seconds: float, steps_an_epoch: int) -> float:
        assert progress.goal is not None
        goal, now = progress.goal, self.clock()
        steps_left = (goal * self.end - now) / max(seconds, 1e-6)
        useful_steps = progress.first_step + _MOST_EPOCHS * steps_an_epoch - progress.steps
        if useful_steps < steps_left:  # the time that is left over goes to a further round
            steps_left = useful_steps
            goal = max(progress.done, min(goal, self._share(now + useful_steps * seconds)))
        if steps_left < 1:
            progress.goal = goal
            return goal
        return progress.done + (goal - progress.done) / (1 + steps_left)

    def _share(self, second: float) -> float:
        """The value of `done` for a round that ends at this time."""
        share = second / self.end
        return 1.0 if share > 0.95 else share  # no time for a round after it

    def _round_end(self, progress: TrainingState) -> float:
        """The time at which the round would end if its writing stopped now."""
        return (
            progress.first_second + (self.clock() - progress.first_second) / self.generation_share
        )
