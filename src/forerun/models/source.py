"""A model on its way into memory. Everything that can be refused cheaply is refused first."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from forerun.backends.backend import Backend, Precision, Weights
from forerun.backends.ops import Matrix
from forerun.checkpoints.heads import FULL_MEDUSA_PREFIX, is_full_medusa
from forerun.checkpoints.reader import FLOAT_TYPES, ShapeReader, WeightReader
from forerun.checkpoints.repository import Repository
from forerun.checkpoints.tensors import open_tensors
from forerun.errors import ModelError
from forerun.log import logger
from forerun.models.llama import Llama
from forerun.models.model import Model, ModelConfig
from forerun.progress import progress_bar
from forerun.textfiles import read_json_object

# By the config's model_type.
ARCHITECTURES: dict[str, Callable[[ModelConfig, WeightReader], Model]] = {"llama": Llama}


class ModelSource:
    """Opening reads only the config. `outline` has the model's sizes, and no weights."""

    def __init__(self, repository: Repository) -> None:
        self.repository = repository
        self.name = repository.name
        values = read_json_object(repository.require("config.json"))
        self._config = ModelConfig(self.name, values)
        self._architecture = _architecture_of(self._config)
        if values.get("quantization_config"):
            raise ModelError(
                f"{self.name} is a quantised checkpoint, which is not supported; use the original "
                "with --quantization int8 or int4."
            )
        stored_type = values.get("dtype") or values.get("torch_dtype")
        self._stored_type = stored_type if stored_type in FLOAT_TYPES else "float16"
        shapes = ShapeReader(self.name, self._stored_type)
        self.outline = self._architecture(self._config, shapes)
        self._outline_matrices = shapes.matrices

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        eos = {"eos_token_id": self._config.values.get("eos_token_id")}
        return eos | self.repository.json("generation_config.json")

    def precision(self, dtype: str, quantization: str | None) -> Precision:
        quantization = None if quantization == "none" else quantization
        stored_in_fp32 = self._stored_type == "float32" and not quantization
        exact = dtype == "float32" or (dtype == "auto" and stored_in_fp32)
        # Widening loses nothing, so float32 leaves 16-bit weights as they are stored.
        return Precision(None if dtype in ("auto", "float32") else dtype, quantization, exact)

    def format_name(self, precision: Precision) -> str:
        return precision.quantization or precision.float_type or self._stored_type

    def weight_bytes(self, backend: Backend, precision: Precision) -> int:
        return backend.weight_bytes(self._outline_matrices, precision)

    @cached_property
    def _opened(self) -> tuple[Model, list[Matrix]]:
        weights = WeightReader(self.name, open_tensors(self.repository))
        model = self._architecture(self._config, weights)
        unused = weights.unused()
        if is_full_medusa(self._config.values):  # its heads are a drafter's to read
            unused = [name for name in unused if not name.startswith(FULL_MEDUSA_PREFIX)]
        if unused:
            logger.warning(
                "%s holds %d tensors that its config does not call for, such as %s.",
                self.name,
                len(unused),
                unused[0],
            )
        return model, weights.matrices

    def open(self) -> Model:
        """Downloads the weights if need be, and checks every tensor's name and shape."""
        return self._opened[0]

    def load(self, backend: Backend, precision: Precision) -> Weights:
        matrices = self._opened[1]
        total = sum(matrix.outputs * matrix.inputs for matrix in matrices)
        with progress_bar(f"Loading {self.name}", total) as advance:
            return backend.load(
                matrices, precision, lambda matrix: advance(matrix.outputs * matrix.inputs)
            )


def _architecture_of(config: ModelConfig) -> Callable[[ModelConfig, WeightReader], Model]:
    model_type = str(config.values.get("model_type"))
    if model_type not in ARCHITECTURES:
        named = config.values.get("architectures") or "no architecture"
        raise ModelError(
            f"{config.name} has the unsupported model type {model_type!r} ({named}); use a model "
            f"of one of these types: {', '.join(ARCHITECTURES)}."
        )
    return ARCHITECTURES[model_type]
