"""What all draft heads have in common."""

import numpy as np
from numpy.typing import NDArray

from forerun.backends.backend import KvShape


class Heads:
    description: str
    depth: int | None = None  # the most tokens that they can draft, if there is a limit
    max_length: int | None = None  # of a sequence
    token_map: NDArray[np.int64] | None = None  # the target's id for each logit
    # The target's layers whose inputs they read, ascending. With none, they read its last state.
    aux_layers: tuple[int, ...] = ()
    kv_shape: KvShape | None = None
