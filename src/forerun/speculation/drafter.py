"""The protocol that every drafter follows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from forerun.backends.backend import Rows
from forerun.models.runner import States
from forerun.speculation.acceptance import Verdict
from forerun.speculation.calibration import Calibration
from forerun.speculation.context import Context
from forerun.speculation.draft import Draft, DraftTree
from forerun.speculation.planner import RowPrices


class Drafter:
    """Subclass this, write `propose`, and pass an instance as `LLM(drafters=[...])`."""

    name: str = "custom"

    def propose(self, draft: Draft) -> None:
        """Calls `draft.offer` with any number of guesses."""
        raise NotImplementedError


@dataclass(frozen=True)
class Round:
    """One step's drafting."""

    trees: list[DraftTree]  # those that this drafter may add to
    planned: list[DraftTree]  # all that compete for rows
    prices: RowPrices
    calibration: Calibration
    clock: Callable[[], float]
    keeps_distributions: bool  # the acceptance rule needs `Node.drawn_from`
    seconds_decoded: float = 0.0  # by the engine so far, without its idle time


class Outcome(NamedTuple):
    """A verified tree. Its context already holds the new tokens."""

    tree: DraftTree
    verdict: Verdict
    logits: Rows  # the target's, for each of tree.rows


class BatchDrafter:
    """The engine's own form of the protocol: a whole batch at once, and word of the outcome."""

    name: str
    # What to suggest when the drafter's guesses are wrong too often.
    advice = "It does not suit this model or this text"
    reads_states = False  # whether `observe` is called

    def takes(self, tree: DraftTree) -> bool:
        """Whether this drafter can draft for the sequence at all."""
        return tree.limits.depth > 0

    def propose(self, round: Round) -> None:
        for tree in round.trees:
            self.propose_for(tree)

    def propose_for(self, tree: DraftTree) -> None:
        raise NotImplementedError

    def observe(self, context: Context, start: int, states: States) -> None:
        """Gets the target's states for the tokens from `start` on, as they enter its cache."""

    def learn(self, outcome: Outcome) -> None:
        """Called for each tree that this drafter was shown."""

    def finish(self, context: Context) -> None:
        """Called when a sequence has ended."""


class UserDrafter(BatchDrafter):
    def __init__(self, drafter: Drafter, name: str) -> None:
        self.name = name
        self._drafter = drafter

    def propose_for(self, tree: DraftTree) -> None:
        self._drafter.propose(Draft(tree, self.name))
