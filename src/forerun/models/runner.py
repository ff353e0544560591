"""A loaded model with its KV cache."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from forerun.backends.adapter import Adapter
from forerun.backends.backend import Backend, KvCache, Rows, Span, Weights
from forerun.backends.ops import Ops, Tensor
from forerun.backends.pass_counts import PassCounts, last_pass_of
from forerun.models.model import Model
from forerun.models.prefill_shortcut import PrefillShortcut, layers_that_keep


class HiddenStates(NamedTuple):
    """A pass's final hidden states, and the aux hidden states that a drafter asked for."""

    hidden: Rows  # [rows, hidden], after the final norm
    aux_hidden_states: list[Rows]  # the residual stream entering each of `aux_layers`

    def pick(self, rows: slice | list[int]) -> "HiddenStates":
        return HiddenStates(self.hidden[rows], [aux[rows] for aux in self.aux_hidden_states])


class Runner:
    """Runs a loaded model over its KV cache.

    The body and the LM head are separate programs, so that only chosen rows get logits.
    """

    def __init__(
        self,
        backend: Backend,
        model: Model,
        weights: Weights,
        cache: KvCache,
        skipped_layers: Collection[int] = (),
        aux_layers: Collection[int] = (),
    ) -> None:
        self.backend = backend
        self.model = model
        self.weights = weights
        self.cache = cache

        def body(ops: Ops) -> list[Tensor]:
            x = model.embed(ops)
            aux_hidden_states = []
            for index, layer in enumerate(model.layers):
                if index in aux_layers:
                    aux_hidden_states.append(x)
                if index not in skipped_layers:
                    x = layer(ops, x)
            if len(model.layers) in aux_layers:  # what enters the final norm
                aux_hidden_states.append(x)
            return [model.finish(ops, x), *aux_hidden_states]

        def head(ops: Ops, hidden: Tensor) -> list[Tensor]:
            return [model.logits(ops, hidden)]

        self._body = backend.compile(body, weights, cache)
        self._head = backend.compile(head, weights, input_widths=[model.hidden_size])
        self.shortcut: PrefillShortcut | None = None
        is_plain = not skipped_layers and not aux_layers
        if is_plain and (first := layers_that_keep(model)) < len(model.layers):
            self.shortcut = PrefillShortcut(backend, model, weights, cache, first)

    def forward(self, spans: Sequence[Span]) -> HiddenStates:
        """Runs the model's body over the spans, writes their KV, and returns hidden states."""
        hidden, *aux_hidden_states = self._body(spans)
        return HiddenStates(hidden, aux_hidden_states)

    def logits(self, hidden: Rows, adapters: Sequence[Adapter | None] = ()) -> Rows:
        """Runs the LM head, which gives [rows, vocabulary]. `adapters` are those of the rows."""
        is_adapted = any(own and self.model.head.matrix in own.products for own in adapters)
        spans = [Span([0], 0, (), adapter=own) for own in adapters] if is_adapted else ()
        return self._head(spans, hidden)[0]

    def embedder(self) -> Callable[[Sequence[int]], Rows]:
        """Makes a function that gives tokens' rows of the model's embedding, unscaled. A drafter
        that uses it holds no copy of the table."""
        program = self.backend.compile(lambda ops: [ops.embed(self.model.embedding)], self.weights)
        return lambda tokens: program([Span(tokens, 0, ())])[0]

    def last_pass(self) -> PassCounts:
        """The work of the last `forward` and the last `logits` together."""
        return last_pass_of(self._body, self._head)

    def take_profile(self) -> dict[str, float]:
        """Seconds by kind of operation since the last call."""
        seconds: Counter[str] = Counter()
        seconds.update(self._body.take_profile())
        for part in (self.shortcut.lower, self.shortcut.upper) if self.shortcut else ():
            seconds.update(part.take_profile())
        seconds.update({"LM head": sum(self._head.take_profile().values())})
        return dict(seconds)
