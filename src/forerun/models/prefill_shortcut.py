"""A pass that leaves most of a prompt's rows out of a model's last layers.

Layers that read an earlier layer's KV keep nothing themselves. Where a model ends in such layers,
as Gemma 4 E2B does for 70% of its arithmetic, they matter only for rows whose logits are wanted.
"""

from collections.abc import Sequence
from itertools import accumulate

from forerun.backends.backend import Backend, KvCache, Rows, Span, StateSlots, Weights, index_of
from forerun.backends.graph import Step, trace
from forerun.backends.ops import Ops, Tensor
from forerun.models.model import Model


class PrefillShortcut:
    """The body as two programs: the layers before `first`, and those from it on."""

    def __init__(
        self, backend: Backend, model: Model, weights: Weights, cache: KvCache, first: int
    ) -> None:
        def lower(ops: Ops) -> list[Tensor]:
            x = model.embed(ops)
            for layer in model.layers[:first]:
                x = layer(ops, x)
            return [x]

        def upper(ops: Ops, x: Tensor) -> list[Tensor]:
            model.embed(ops)  # the layers may have inputs of their own from it
            for layer in model.layers[first:]:
                x = layer(ops, x)
            return [model.finish(ops, x)]

        self._backend, self._width = backend, model.hidden_size
        self.lower = backend.compile(lower, weights, cache)
        self.upper = backend.compile(upper, weights, cache, [model.hidden_size])
        below, above = _products(trace(lower, 0).steps), _products(trace(upper, 1).steps)
        self.saving = above / (below + above)  # of a row's arithmetic, if it is left out

    def forward(self, spans: Sequence[Span], counts: Sequence[int]) -> Rows:
        """Writes every row's KV, and gives the hidden states of so many last rows of each span,
        with the bits of a whole pass. The other rows are zeros."""
        (x,) = self.lower(spans)
        ends = accumulate(len(span.tokens) for span in spans)
        rows = [row for end, n in zip(ends, counts, strict=True) for row in range(end - n, end)]
        hidden = self._backend.new_rows(len(x), self._width)
        if rows:
            kept = [_last_rows(span, n) for span, n in zip(spans, counts, strict=True) if n]
            hidden[index_of(rows)] = self.upper(kept, x[index_of(rows)])[0]
        return hidden


def layers_that_keep(model: Model) -> int:
    """How many layers there are before those at the end that only read others' KV."""
    count = len(model.layers)
    while count > 1 and _only_reads_kv(_steps_of_layer(model, count - 1)):
        count -= 1
    return count


def _steps_of_layer(model: Model, index: int) -> list[Step]:
    return trace(lambda ops: [model.layers[index](ops, model.embed(ops))], 0).steps


def _only_reads_kv(steps: list[Step]) -> bool:
    mixers = [step for step in steps if step.operation in ("attend", "convolve", "recur")]
    return bool(mixers) and all(s.operation == "attend" and s.arguments[1] is None for s in mixers)


def _products(steps: list[Step]) -> int:
    layers = (one for step in steps if step.operation == "linears" for one in step.arguments[1:])
    return sum(layer.matrix.outputs * layer.matrix.inputs for layer in layers)


def _last_rows(span: Span, count: int) -> Span:
    start = span.start + len(span.tokens) - count
    return span._replace(tokens=span.tokens[-count:], start=start, states=StateSlots())
