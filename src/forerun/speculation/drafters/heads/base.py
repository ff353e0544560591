"""What the drafters that read the target's hidden states share."""

from forerun.backends.backend import Backend, Rows
from forerun.core.cost_model import CostModel
from forerun.core.sequence import Sequence
from forerun.models.heads.network import Heads
from forerun.models.runner import HiddenStates
from forerun.speculation.draft import DraftTree
from forerun.speculation.drafters.autoregressive import AutoregressiveDrafter

# For a cost model: without attention, a pass costs the same after any number of tokens.
_NO_ATTENTION = 1e12


class HeadsDrafter(AutoregressiveDrafter):
    reads_states = True
    advice = "Run `forerun doctor` with the same options to find out why"

    def __init__(
        self, name: str, backend: Backend, costs: CostModel, network: Heads, vocab_size: int
    ) -> None:
        super().__init__(name, backend, costs)
        self.network = network
        self._vocab_size = vocab_size
        if network.token_map is not None:
            self._spread = backend.spreader(network.token_map, vocab_size)

    def over_target_ids(self, logits: Rows) -> Rows:
        """Tokens outside a reduced vocabulary are never offered, nor are ids that only pad it."""
        if self.network.token_map is not None:
            logits = self._spread(logits)
        return logits[:, : self._vocab_size]


class LastStateDrafter(HeadsDrafter):
    """Reads only the state that gave the newest token, and so never has to catch up."""

    def __init__(self, name: str, backend: Backend, network: Heads, vocab_size: int) -> None:
        super().__init__(name, backend, CostModel(_NO_ATTENTION), network, vocab_size)

    def observe(self, sequence: Sequence, start: int, states: HiddenStates) -> None:
        # A preempted sequence may resume from the prefix cache, and compute no row before its
        # root. So the state stays with the sequence, and rows computed again leave it alone.
        last = len(states.hidden) - 1
        if start + last == len(sequence.tokens) - 2:
            sequence.notes_of(self.name)["hidden"] = states.hidden[[last]]

    def last_states(self, trees: list[DraftTree]) -> Rows:
        states = [tree.sequence.notes_of(self.name)["hidden"] for tree in trees]
        return self.backend.concatenate(states)
