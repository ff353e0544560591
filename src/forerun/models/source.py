"""A model on its way into memory. Everything that can be refused cheaply is refused first."""

import hashlib
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from forerun.backends.backend import Backend, Precision, Weights
from forerun.checkpoints.checkpoint import Checkpoint, FolderCheckpoint, identity_of
from forerun.checkpoints.heads import FULL_MEDUSA_PREFIX, is_full_medusa
from forerun.checkpoints.quantized.catalog import method_named
from forerun.checkpoints.repository import Repository
from forerun.checkpoints.stored import numpy_type
from forerun.checkpoints.weight_reader import WeightReader
from forerun.config.model_overrides import with_overrides
from forerun.errors import OptionError
from forerun.models.architectures import architecture_of
from forerun.models.model import Model, ModelConfig
from forerun.models.unread import brings_own_code, check_unread_keys, check_unread_tensors
from forerun.utils.progress import progress_bar

_OWN_QUANTIZATIONS = ("int8", "int4")
# Trained drafters store the fingerprint, so the choice of its matrices must never change. There are
# enough in a row to include every kind that a layer has.
_FINGERPRINT_MATRICES = 8
_FINGERPRINT_ROWS = 4
_FINGERPRINT_DEEP_LAYER = 15


class ModelSource:
    """A model's files and architecture.

    Making one reads only the config. `outline` has the model's sizes, and no weights.

    `overrides` are options that stand in for keys of the config, such as rope_scaling.
    """

    def __init__(self, repository: Repository, overrides: Mapping[str, Any] | None = None) -> None:
        self.repository = repository
        self.name = repository.name
        self.checkpoint = _open_checkpoint(repository, overrides or {})
        self.is_quantized = self.checkpoint.is_quantized
        self._config = ModelConfig(
            self.name,
            with_overrides(self.checkpoint.config, overrides or {}),
            "metadata" if repository.gguf else "config.json",
        )
        self._architecture = architecture_of(self._config)
        shapes = self.checkpoint.shapes()
        self.outline = self._architecture(self._config, shapes)
        check_unread_keys(self._config)
        self._outline_matrices = shapes.matrices

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        return self.checkpoint.generation_config()

    def precision(self, dtype: str, quantization: str | None) -> Precision:
        quantization = self._own_quantization(quantization)
        stored_in_fp32 = self.checkpoint.stored_type == "float32" and not quantization
        exact = dtype == "float32" or (dtype == "auto" and stored_in_fp32)
        # Widening loses nothing, so float32 leaves 16-bit weights as they are stored.
        return Precision(None if dtype in ("auto", "float32") else dtype, quantization, exact)

    def _own_quantization(self, asked: str | None) -> str | None:
        """The quantization to apply at load, if any.

        Naming a checkpoint's format only confirms it.
        """
        if asked is None or method_named(asked) in ("none", self.checkpoint.method):
            return None
        if asked in _OWN_QUANTIZATIONS and not self.is_quantized:
            return asked
        stored = self.checkpoint.stored_type
        reason = "and is not quantized twice" if asked in _OWN_QUANTIZATIONS else f"not {asked}"
        raise OptionError(
            f"{self.name} is stored as {stored}, {reason}; leave out its quantization option."
        )

    def format_name(self, precision: Precision) -> str:
        stored = self.checkpoint.stored_type
        return (
            stored
            if self.is_quantized
            else precision.quantization or precision.float_type or stored
        )

    def weight_bytes(self, backend: Backend, precision: Precision) -> int:
        return backend.weight_bytes(self._outline_matrices, precision)

    @cached_property
    def _opened(self) -> tuple[Model, WeightReader]:
        weights = self.checkpoint.weights()
        model = self._architecture(self._config, weights)
        weights.ignore_under("mtp.", "model.mtp.")  # layers that only a drafter runs
        unused = weights.unused()
        if is_full_medusa(self._config.values):  # its heads are a drafter's to read
            unused = [name for name in unused if not name.startswith(FULL_MEDUSA_PREFIX)]
        # llama.cpp uses every tensor of a layer, or refuses the file.
        is_strict = self.checkpoint.method == "gguf" or brings_own_code(self._config)
        check_unread_tensors(self.name, weights, unused, is_strict)
        return model, weights

    @property
    def has_lm_head(self) -> bool:
        """Whether it can generate, as many embedding models cannot. This opens the weights."""
        return self._opened[1].has_lm_head

    @property
    def reader(self) -> WeightReader:
        """What gave the opened model its matrices."""
        return self._opened[1]

    def open(self) -> Model:
        """Downloads the weights if need be, and checks every tensor's name and shape."""
        return self._opened[0]

    @cached_property
    def fingerprint(self) -> str:
        """Tells fine-tunes apart by a sample of the middle and last layers' weights. It is the same
        for a renamed, sharded or widened copy."""
        model, weights = self._opened
        left_out = {table.name for table in weights.tables}
        if (last := len(model.layers) - 1) >= _FINGERPRINT_DEEP_LAYER:
            left_out |= {
                f"model.layers.{last - 1}.mlp.up_proj",
                f"model.layers.{last}.mlp.down_proj",
            }
        matrices = [matrix for matrix in weights.matrices if matrix.name not in left_out]
        middle = matrices[len(matrices) // 2 :][:_FINGERPRINT_MATRICES]
        digest = hashlib.sha256()
        for matrix in middle + matrices[-_FINGERPRINT_MATRICES:]:
            spec = matrix.quant_spec and matrix.quant_spec.rows(lambda a: a[:_FINGERPRINT_ROWS])
            rows = (spec.read_floats() if spec else matrix.read())[:_FINGERPRINT_ROWS]
            rows = rows.astype("float32")
            digest.update(rows.astype(numpy_type("bfloat16")).tobytes())
        return digest.hexdigest()[:16]

    def load(self, backend: Backend, precision: Precision) -> Weights:
        matrices = self._opened[1].matrices
        total = sum(matrix.outputs * matrix.inputs for matrix in matrices)
        with progress_bar(f"Loading {self.name}", total) as advance:
            return backend.load(
                matrices,
                precision,
                lambda matrix: advance(matrix.outputs * matrix.inputs),
                identity_of(self.checkpoint, self.checkpoint.stamps),
            )


def _open_checkpoint(repository: Repository, overrides: Mapping[str, Any]) -> Checkpoint:
    if repository.gguf is None:
        return FolderCheckpoint(repository, overrides)
    from forerun.checkpoints.gguf.checkpoint import GgufCheckpoint  # a slow import

    return GgufCheckpoint(repository.gguf)
