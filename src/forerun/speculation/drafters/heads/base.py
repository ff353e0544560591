"""What the drafters that read the target's hidden states share."""

from dataclasses import dataclass, field

from forerun.backends.backend import Backend, Rows
from forerun.core.cost_model import CostModel
from forerun.core.sequence import DrafterState, Sequence
from forerun.models.heads.network import Heads
from forerun.models.model import Model
from forerun.models.runner import HiddenStates
from forerun.speculation.drafters.autoregressive import AutoregressiveDrafter
from forerun.speculation.expansion import Expansion
from forerun.speculation.planning.pacing import OwnExpansion
from forerun.speculation.tree import Node

# For a cost model: without attention, a pass costs the same after any number of tokens.
_NO_ATTENTION = 1e12


@dataclass(eq=False)
class StateExpansion(Expansion):
    """An expansion with the state that each expanded node's row gave, which its children read."""

    states: dict[Node | None, Rows] = field(default_factory=dict)

    def replace(self, place: int, node: Node) -> None:
        self.states[node] = self.states.pop(self.nodes[place])
        super().replace(place, node)


class HeadsDrafter(AutoregressiveDrafter[OwnExpansion]):
    """A drafter that runs `Heads`."""

    reads_states = True
    advice = "Run `forerun doctor` with the same options to find out why"

    def __init__(self, backend: Backend, network: Heads, base: Model, costs: CostModel) -> None:
        super().__init__(network.method, backend, costs)
        self.network = network
        self._vocab_size = base.vocab_size
        self._target_widths = [base.hidden_size] * network.states_read
        if network.token_map is not None:
            self._spread = backend.spreader(network.token_map, base.vocab_size)

    def over_target_ids(self, logits: Rows) -> Rows:
        """The logits by the target's ids. Tokens outside a reduced vocabulary are never offered,
        nor are ids that only pad it."""
        if self.network.token_map is not None:
            logits = self._spread(logits)
        return logits[:, : self._vocab_size]

    def _states_read(self, states: HiddenStates) -> list[Rows]:
        """Those of the target's states that the heads read. An observer may have added others."""
        return states.aux_hidden_states[: len(self.network.aux_layers)] or [states.hidden]


class LastStateDrafter(HeadsDrafter[OwnExpansion]):
    """Heads without KV, which read only the states that gave the newest token."""

    def __init__(self, backend: Backend, network: Heads, base: Model) -> None:
        super().__init__(backend, network, base, CostModel(_NO_ATTENTION))
        self._last_states = DrafterState[list[Rows]](lambda _: [])

    def observe(self, sequence: Sequence, start: int, states: HiddenStates) -> None:
        # A preempted sequence may resume from the prefix cache, and compute no row before its
        # root. So the state stays with the sequence, and rows computed again leave it alone.
        last = len(states.hidden) - 1
        if start + last == len(sequence.tokens) - 2:
            self._last_states.of(sequence)[:] = [part[[last]] for part in self._states_read(states)]

    def last_states(self, expansions: list[OwnExpansion]) -> list[Rows]:
        """The inputs of `Heads.read_target`, with a row for each expansion."""
        each = [self._last_states.of(expansion.tree.sequence) for expansion in expansions]
        return [self.backend.concatenate(parts) for parts in zip(*each, strict=True)]
