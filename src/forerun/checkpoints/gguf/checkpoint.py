"""Implements `Checkpoint` for GGUF."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gguf import LlamaFileType

from forerun.checkpoints.gguf.architectures import translation_of
from forerun.checkpoints.gguf.ggml_types import is_float, keeps_values
from forerun.checkpoints.gguf.header import GgufModel
from forerun.checkpoints.gguf.settings import sampling_defaults
from forerun.checkpoints.gguf.tokenizer import end_of_text_ids
from forerun.checkpoints.weight_reader import WeightReader
from forerun.utils.log import logger

_FLOAT_NAMES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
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
        self.stored_type: str = mixture if self.is_quantized else _FLOAT_NAMES[usual.name]
        if converted := [kind.name for kind in sizes if not keeps_values(kind)]:
            logger.warning(
                "The %s tensors of %s are converted to int8, which rounds them slightly and takes "
                "more memory than the file.",
                ", ".join(converted),
                model.metadata.name,
            )

    @property
    def files(self) -> list[Path]:
        return self._model.paths

    def generation_config(self) -> dict[str, Any]:
        metadata = self._model.metadata
        return {"eos_token_id": end_of_text_ids(metadata)} | sampling_defaults(metadata)

    def shapes(self) -> WeightReader:
        """The real weights' reader: each tensor has its own type, so only the file gives sizes."""
        return self.weights()

    def weights(self) -> WeightReader:
        return WeightReader(self._model.metadata.name, self._tensors)
