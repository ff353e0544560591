"""Shows the model's states to code outside the engine, as a drafter would be shown them."""

from collections.abc import Callable, Collection

from forerun.core.sequence import Sequence
from forerun.engine.engine import Engine
from forerun.models.runner import HiddenStates, Runner
from forerun.speculation.draft import DraftTree
from forerun.speculation.drafter import BatchDrafter

# Gets a sequence, the index of a token, and the states from that token on.
Observer = Callable[[Sequence, int, HiddenStates], None]


class _Watcher(BatchDrafter):
    name = "the watcher of states"
    reads_states = True

    def __init__(self, observer: Observer) -> None:
        self._observer = observer

    def takes(self, tree: DraftTree) -> bool:
        return False

    def observe(self, sequence: Sequence, start: int, states: HiddenStates) -> None:
        self._observer(sequence, start, states)


def watch_states(engine: Engine, aux_layers: Collection[int], observer: Observer) -> None:
    """The taps replace the engine's own, so they must begin with those that its drafter reads."""
    old = engine.runner
    engine.runner = Runner(old.backend, old.model, old.weights, old.cache, aux_layers=aux_layers)
    engine.speculator.drafter_set.planned.append(_Watcher(observer))
