"""A linear guess at a model's next hidden state, and its file beside the packed weights.

`forerun warm` fits it to text that the model writes by itself, so it holds nothing of any request.
"""

import hashlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from forerun.checkpoints.checkpoint import identity_of
from forerun.models.source import ModelSource
from forerun.utils.atomic import atomic_write
from forerun.utils.cache_folder import cache_root

# The accuracy grows with the logarithm of this: twice as many add about two points.
USUAL_TOKENS = 32_768
_SUFFIX = ".warm-v1"


class StateMap(NamedTuple):
    """next state = weights @ [state, embedding of the token that it gave] + bias

    The embedding is scaled to a root mean square of 1.
    """

    weights: NDArray[np.float16]
    bias: NDArray[np.float32]
    tokens: int  # that it was fitted to

    def write(self, path: Path) -> None:
        arrays: dict[str, NDArray[Any]] = {"weights": self.weights, "bias": self.bias}
        with atomic_write(path, shared=True) as partial:
            partial.chmod(0o600)
            partial.write_bytes(safetensors.numpy.save(arrays, {"tokens": str(self.tokens)}))

    @classmethod
    def read(cls, path: Path, source: ModelSource) -> "StateMap | None":
        """None if there is no sound map of this model's sizes."""
        try:
            with safetensors.safe_open(path, "numpy") as file:
                weights, bias = file.get_tensor("weights"), file.get_tensor("bias")
                tokens = int(file.metadata()["tokens"])
        except (OSError, safetensors.SafetensorError, LookupError, TypeError, ValueError):
            return None
        width = source.outline.hidden_size
        fits = weights.shape == (width, width + source.outline.embedding.inputs)
        fits = fits and weights.dtype == np.float16 and bias.shape == (width,)
        return cls(weights, bias, tokens) if fits else None


def map_path(source: ModelSource) -> Path:
    """One map serves a checkpoint in every weight format."""
    key = hashlib.sha256(identity_of(source.checkpoint).encode()).hexdigest()[:32]
    return cache_root() / "warm" / (key + _SUFFIX)
