"""Hooks through which code outside the engine follows its steps."""

from forerun.core.sequence import Sequence
from forerun.engine.request import Request
from forerun.models.runner import HiddenStates


class StepObserver:
    """The base class of what `Engine.add_observer` takes.

    Its methods run on the thread that steps.
    """

    # The layers whose inputs `on_hidden_states` gets beside the final states, or None if it is
    # not to be called. They replace the drafter's own, so they must begin with those.
    aux_layers: tuple[int, ...] | None = None

    def on_requests(self, requests: list[Request]) -> None:
        """Gets the requests that have just gained tokens, ended, failed or been aborted."""

    def on_hidden_states(self, sequence: Sequence, start: int, states: HiddenStates) -> None:
        """Gets the target's states for the tokens from `start` on, as they enter its cache."""
