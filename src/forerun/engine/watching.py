"""Shows the model's states to code outside the engine, as a drafter would be shown them."""

from collections.abc import Callable, Collection

from forerun.engine.engine import Engine
from forerun.models.runner import Runner, States
from forerun.speculation.context import Context
from forerun.speculation.draft import DraftTree
from forerun.speculation.drafter import BatchDrafter

# Gets a sequence, the index of a token, and the states from that token on.
Observer = Callable[[Context, int, States], None]


class _Watcher(BatchDrafter):
    name = "the watcher of states"
    reads_states = True

    def __init__(self, observer: Observer) -> None:
        self._observer = observer

    def takes(self, tree: DraftTree) -> bool:
        return False

    def observe(self, context: Context, start: int, states: States) -> None:
        self._observer(context, start, states)


def watch_states(engine: Engine, tapped_layers: Collection[int], observer: Observer) -> None:
    """The taps replace the engine's own, so they must begin with those that its drafter reads."""
    old = engine.runner
    engine.runner = Runner(
        old.backend, old.model, old.weights, old.cache, tapped_layers=tapped_layers
    )
    engine.speculator.lineup.planned.append(_Watcher(observer))
