"""An LM head for drafts."""

from collections.abc import Callable

from forerun.backends.backend import Backend, Rows, Weights
from forerun.backends.ops import Ops, Tensor


class DraftHead:
    """Gives a drafter's logits. `logits(ops, x)` is its whole head, over rows of this width.

    Of a large vocabulary only the likeliest tokens get their true logits, and the others get
    estimates; see `forerun.backends.sketch`. A row's result depends on that row alone.
    """

    def __init__(
        self,
        backend: Backend,
        weights: Weights,
        logits: Callable[[Ops, Tensor], Tensor],
        width: int,
    ) -> None:
        self._program = backend.compile_head(lambda ops, x: [logits(ops, x)], weights, width)

    def __call__(self, x: Rows) -> Rows:
        return self._program((), x)[0]
