"""The protocol that every drafter follows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from forerun.backends.backend import Rows
from forerun.core.sequence import Sequence
from forerun.models.runner import HiddenStates
from forerun.speculation.acceptance import AcceptedPath
from forerun.speculation.draft import Draft, DraftTree
from forerun.speculation.planning.calibration import Calibration
from forerun.speculation.planning.planner import RowPrices


class Drafter:
    """Subclass this, write `propose`, and pass an instance as `LLM(drafters=[...])`."""

    name: str = "custom"

    def propose(self, draft: Draft) -> None:
        """Calls `draft.offer` with any number of guesses."""
        raise NotImplementedError


@dataclass(frozen=True)
class DraftBatch:
    """One step's drafting."""

    trees: list[DraftTree]  # those that this drafter may add to
    planned: list[DraftTree]  # all that compete for rows
    prices: RowPrices
    calibration: Calibration
    clock: Callable[[], float]
    keeps_distributions: bool  # the acceptance rule needs `Node.drawn_from`
    seconds_decoded: float = 0.0  # by the engine so far, without its idle time


class VerifiedDraft(NamedTuple):
    """A verified tree. Its context already holds the new tokens."""

    tree: DraftTree
    accepted_path: AcceptedPath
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

    def propose(self, batch: DraftBatch) -> None:
        for tree in batch.trees:
            self.propose_for(tree)

    def propose_for(self, tree: DraftTree) -> None:
        raise NotImplementedError

    def observe(self, sequence: Sequence, start: int, states: HiddenStates) -> None:
        """Gets the target's states for the tokens from `start` on, as they enter its cache."""

    def learn(self, verified: VerifiedDraft) -> None:
        """Called for each tree that this drafter was shown."""

    def finish(self, sequence: Sequence) -> None:
        """Called when a sequence has ended."""


class UserDrafter(BatchDrafter):
    def __init__(self, drafter: Drafter, name: str) -> None:
        self.name = name
        self._drafter = drafter

    def propose_for(self, tree: DraftTree) -> None:
        self._drafter.propose(Draft(tree, self.name))
