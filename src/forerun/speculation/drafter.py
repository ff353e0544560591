"""The protocol that every drafter follows."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from forerun.core.cost_model import CostModel
from forerun.core.sequence import DrafterState, Sequence
from forerun.models.runner import HiddenStates
from forerun.speculation.acceptance import AcceptedPath, Samples
from forerun.speculation.draft import Draft, DraftTree
from forerun.speculation.planning.calibration import Calibration
from forerun.speculation.planning.planner import RowPrices

# What a drafter hands itself from `propose` to `learn`, for one tree.
Proposal = TypeVar("Proposal")


class Drafter:
    """A user's own drafter: subclass it, write `propose`, and pass `LLM(drafters=[...])`."""

    name: str = "custom"

    def propose(self, draft: Draft) -> None:
        """Calls `draft.offer` with any number of guesses."""
        raise NotImplementedError


@dataclass(frozen=True)
class DraftBatch:
    """What one drafter is given in one step."""

    trees: list[DraftTree]  # those that this drafter may add to
    planned: list[DraftTree]  # all that compete for rows
    prices: RowPrices
    calibration: Calibration
    clock: Callable[[], float]
    keeps_distributions: bool  # the acceptance rule needs `Node.drawn_from`
    seconds_decoded: float = 0.0  # by the engine so far, without its idle time
    deadline: float = math.inf  # by the clock, for passes over planned trees
    target_costs: CostModel | None = None
    is_trial: bool = False  # a pass is wanted even if it is not expected to pay


class VerifiedDraft(NamedTuple):
    """A tree that the target has verified. Its sequence already holds the new tokens."""

    tree: DraftTree
    accepted_path: AcceptedPath
    samples: Samples  # what the target's logits gave at each of tree.rows


class BatchDrafter(Generic[Proposal]):
    """The engine's drafter interface: it proposes for a whole batch, and is told the outcome.

    It keeps nothing about a step in itself: `propose` returns what `learn` needs. What it knows
    of a sequence lies in a `DrafterState`, and its KV in a group of the cache.
    """

    name: str
    # What to suggest when the drafter's guesses are wrong too often.
    advice = "It does not suit this model or this text"
    reads_states = False  # whether `observe` is called
    reads_top = 0  # the count that `learn` asks of `Samples.best`
    reads_prompt = True  # whether it needs every row's states, or only those that give a token

    def takes(self, tree: DraftTree) -> bool:
        """Whether this drafter can draft for the sequence at all."""
        return tree.limits.depth > 0

    def propose(self, batch: DraftBatch) -> Mapping[DraftTree, Proposal]:
        """Adds candidates to the batch's trees. Returns a proposal for each that it worked on."""
        return {tree: self.propose_for(tree) for tree in batch.trees}

    def propose_for(self, tree: DraftTree) -> Proposal:
        """Adds candidates to one tree, for a drafter that gains nothing from a batch."""
        raise NotImplementedError

    def observe(self, sequence: Sequence, start: int, states: HiddenStates) -> None:
        """Gets the target's states for the tokens from `start` on, as they enter its cache."""

    def learn(self, verified: VerifiedDraft, proposal: Proposal) -> None:
        """Gets each tree that it had a proposal for, once the target has verified it."""

    def finish(self, sequence: Sequence) -> None:
        """Gets each sequence that has ended."""


AnyDrafter = BatchDrafter[Any]


class UserDrafter(BatchDrafter[None]):
    """Runs a user's `Drafter`, one sequence at a time."""

    def __init__(self, drafter: Drafter, name: str) -> None:
        self.name = name
        self._drafter = drafter
        self._notes = DrafterState[dict[str, Any]](lambda _: {})

    def propose_for(self, tree: DraftTree) -> None:
        self._drafter.propose(Draft(tree, self.name, self._notes.of(tree.sequence)))
