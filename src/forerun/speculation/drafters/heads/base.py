"""What the drafters that read the target's hidden states share."""

from dataclasses import dataclass, field

from forerun.backends.backend import Backend, Rows, Weights
from forerun.backends.ops import Linear
from forerun.checkpoints.heads import HeadsCheckpoint
from forerun.core.cost_model import NO_ATTENTION, CostModel
from forerun.core.sequence import DrafterState, Sequence
from forerun.models.heads.network import Heads
from forerun.models.model import Model
from forerun.models.runner import HiddenStates
from forerun.speculation.drafters.autoregressive import AutoregressiveDrafter
from forerun.speculation.drafters.draft_head import DraftHead
from forerun.speculation.expansion import Expansion
from forerun.speculation.planning.pacing import OwnExpansion
from forerun.speculation.tree import Node


@dataclass(eq=False)
class StateExpansion(Expansion):
    """An expansion with the state that each expanded node's row gave, which its children read."""

    states: dict[Node | None, Rows] = field(default_factory=dict)

    def replace(self, place: int, node: Node) -> None:
        self.states[node] = self.states.pop(self.nodes[place])
        super().replace(place, node)


class HeadsDrafter(AutoregressiveDrafter[OwnExpansion]):
    """A drafter that runs `Heads`."""

    checkpoint: HeadsCheckpoint  # set by the spec that builds it
    reads_states = True
    reads_target_kv = False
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


@dataclass
class _LastStates:
    """The states that gave a sequence's newest token."""

    index: int = -1  # of their own token
    parts: list[Rows] = field(default_factory=list)


class LastStateDrafter(HeadsDrafter[OwnExpansion]):
    """Heads without KV, which read only the states that gave the newest token."""

    reads_prompt = False

    def __init__(
        self, backend: Backend, network: Heads, base: Model, costs: CostModel | None = None
    ) -> None:
        super().__init__(backend, network, base, costs or CostModel(NO_ATTENTION))
        self._last_states = DrafterState(lambda _: _LastStates())

    def observe(self, sequence: Sequence, start: int, states: HiddenStates) -> None:
        # A preempted sequence may resume from the prefix cache, and compute no row before its
        # root. So the state stays with the sequence, and rows computed again leave it alone.
        last, own = len(states.hidden) - 1, self._last_states.of(sequence)
        if own.index != start + last == len(sequence.tokens) - 2:
            own.index, copy = start + last, self.backend.concatenate
            own.parts = [copy([part[last:]]) for part in self._states_read(states)]

    def last_states(self, expansions: list[OwnExpansion]) -> list[Rows]:
        """The inputs of `Heads.read_target`, with a row for each expansion."""
        each = [self._last_states.of(expansion.tree.sequence).parts for expansion in expansions]
        return [self.backend.concatenate(parts) for parts in zip(*each, strict=True)]


def draft_heads(backend: Backend, network: Heads, weights: Weights) -> dict[Linear, DraftHead]:
    """A `DraftHead` for each of the stages' LM heads, which reads the result of `finish`."""

    def head_of(layer: Linear) -> DraftHead:
        return DraftHead(backend, weights, lambda ops, x: ops.linear(x, layer), layer.matrix.inputs)

    return {layer: head_of(layer) for layer in dict.fromkeys(s.lm_head for s in network.stages)}
