"""The candidates for a sequence's next tokens. The root is its newest token."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(eq=False, slots=True)
class Node:
    """One token in a draft tree."""

    token: int
    parent: "Node | None" = None
    drafter: str | None = None  # the first that offered it
    path: tuple[int, ...] = ()  # the tokens from below the root down to this one
    accept_prob: float = 1.0  # of being accepted if its parent is
    path_prob: float = 1.0  # of being accepted: the product of `accept_prob` along its path
    children: dict[int, "Node"] = field(default_factory=dict)
    claims: list[Any] = field(default_factory=list)  # what each drafter said, for calibration
    row: int | None = None  # among the rows that the target verifies, if it is one
    # What its token was drawn from, for rejection sampling. None stands for certainty.
    drawn_from: NDArray[np.float32] | None = None

    @property
    def depth(self) -> int:
        return len(self.path)

    @property
    def unclaimed(self) -> float:
        """The chance that the answer gets here and goes on with a token that is not yet offered."""
        return self.path_prob * (1 - sum(child.accept_prob for child in self.children.values()))

    def add_child(self, token: int, drafter: str) -> "Node":
        child = self.children[token] = Node(token, self, drafter, (*self.path, token))
        return child

    def set_accept_prob(self, accept_prob: float) -> None:
        """Sets this node's `accept_prob`, and updates the `path_prob`s that follow from it.

        Only one child can be accepted, so siblings give way if their sum would exceed 1.
        """
        assert self.parent is not None
        siblings = [node for node in self.parent.children.values() if node is not self]
        taken = sum(sibling.accept_prob for sibling in siblings)
        if taken > 1 - accept_prob:
            for sibling in siblings:
                sibling._update(sibling.accept_prob * (1 - accept_prob) / taken)
        self._update(accept_prob)

    def _update(self, accept_prob: float) -> None:
        assert self.parent is not None
        self.accept_prob = accept_prob
        self.path_prob = self.parent.path_prob * accept_prob
        for child in self.children.values():
            child._update(child.accept_prob)

    def walk(self, kept: set["Node"]) -> Iterator["Node"]:
        """This node and its kept descendants, the likeliest path first: accepting that path then
        moves no KV."""
        yield self
        children = [child for child in self.children.values() if child in kept]
        for child in sorted(children, key=lambda node: -node.path_prob):
            yield from child.walk(kept)
