"""Implements `Checkpoint` for GGUF."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from gguf import LlamaFileType

from forerun.checkpoints.gguf.architectures import translation_of
from forerun.checkpoints.gguf.ggml_types import FLOAT_NAMES, is_float
from forerun.checkpoints.gguf.header import GgufModel
from forerun.checkpoints.gguf.settings import sampling_defaults
from forerun.checkpoints.gguf.tokenizer import end_of_text_ids
from forerun.checkpoints.stored import StoredTensor
from forerun.checkpoints.weight_reader import FLOAT_TYPES, WeightReader

# Names such as Q4_K_M, by their number.
_MIXTURES = {str(kind.value): kind.name.removeprefix("MOSTLY_") for kind in LlamaFileType}


class GgufCheckpoint:
    """A GGUF model under the config keys and tensor names of transformers."""

    method: str | None = "gguf"

    def __init__(self, model: GgufModel) -> None:
        self._model = model
        translation = translation_of(model)
        self.config: Mapping[str, Any] = translation.config
        self._tensors = translation.tensors()
        sizes = Counter[Any]()
        for name, tensor in model.tensors.items():
            sizes[tensor.type] += tensor.bytes if name.startswith("blk.") else 0
        usual = max(sizes, key=sizes.__getitem__)
        self.is_quantized = not all(map(is_float, sizes))
        mixture = _MIXTURES.get(str(model.metadata.values.get("general.file_type")), usual.name)
        self.stored_type: str = mixture if self.is_quantized else FLOAT_NAMES[usual.name]

    @property
    def files(self) -> list[Path]:
        return self._model.paths

    @property
    def stamps(self) -> list[str]:
        return [file.stamp for file in self._model.download()]

    def generation_config(self) -> dict[str, Any]:
        metadata = self._model.metadata
        return {"eos_token_id": end_of_text_ids(metadata)} | sampling_defaults(metadata)

    def shapes(self) -> WeightReader:
        """Each tensor has its own type, so the header gives the sizes. All floats are zeros."""
        tensors = {name: _as_zeros(tensor) for name, tensor in self._tensors.items()}
        return WeightReader(self._model.metadata.name, tensors)

    def weights(self) -> WeightReader:
        self._model.download()
        return WeightReader(self._model.metadata.name, self._tensors)


def _as_zeros(tensor: StoredTensor) -> StoredTensor:
    if tensor.dtype not in FLOAT_TYPES:  # integers come from the metadata
        return tensor
    return replace(tensor, read=partial(np.zeros, tensor.shape, np.float32))
