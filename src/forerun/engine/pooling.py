"""Turns a prompt's hidden states into one embedding."""

import numpy as np

from forerun.backends.backend import Rows
from forerun.errors import RequestError


class Pooler:
    """One prompt's running sum. `dimensions` keeps so many leading components (Matryoshka)."""

    def __init__(self, method: str, prompt_length: int, dimensions: int | None = None) -> None:
        self._dimensions = dimensions
        self._next = prompt_length - 1 if method == "last" else 0  # the position to add next
        self._sum = np.zeros(1, np.float64)  # takes its width from the first row

    def add(self, hidden: Rows, start: int) -> None:
        """Adds the states of the prompt's rows from `start` on to the sum.

        It goes row by row, so that chunk borders change nothing. A preempted prompt repeats rows.
        """
        for row in hidden[self._next - start :]:
            self._sum = self._sum + np.asarray(row, np.float64)
            self._next += 1

    def embedding(self) -> list[float]:
        """The pooled vector, scaled to unit length, which also makes a sum into a mean."""
        width = len(self._sum)
        if self._dimensions is not None and not 0 < self._dimensions <= width:
            raise RequestError(
                f"dimensions must be from 1 to {width} for this model.", "dimensions"
            )
        kept = self._sum[: self._dimensions]
        length = float(np.linalg.norm(kept))
        if not 0 < length < np.inf:
            raise RequestError("The model's hidden states for this input are zero or not numbers.")
        return list((kept / length).astype(np.float32).tolist())
