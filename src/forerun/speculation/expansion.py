"""An autoregressive drafter's work on one tree in one step."""

import sys
from dataclasses import dataclass, field

from forerun.speculation.draft import DraftTree
from forerun.speculation.tree import Node


@dataclass(eq=False)
class Expansion:
    """A drafter subclasses it to hold what one of its passes leaves for the next."""

    tree: DraftTree
    backlog: int = 0  # tokens before the root that the drafter had yet to prefill at the start
    skipped: int = 0  # tokens before the root that it leaves out
    nodes: list[Node] = field(default_factory=list)  # those expanded, in the order of their KV
    # Each pass runs all but so many of those again. A recurrent layer keeps no state for a draft.
    kept_nodes: int = sys.maxsize

    @property
    def keys(self) -> int:
        """The tokens before the root that each pass attends to."""
        return self.tree.start - self.skipped

    @property
    def repeated_rows(self) -> int:
        """The rows of the next pass beside those of its frontier."""
        return max(0, len(self.nodes) - self.kept_nodes)

    def replace(self, place: int, node: Node) -> None:
        """Puts a node of the tree in the place of the stand-in that was expanded for it."""
        self.nodes[place] = node
