"""An autoregressive drafter's work on one tree in one step."""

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

    @property
    def keys(self) -> int:
        """The tokens before the root that each pass attends to."""
        return self.tree.start - self.skipped
