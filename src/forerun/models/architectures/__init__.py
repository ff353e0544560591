"""One file for each architecture. A file's MODEL_TYPES says which configs it serves."""

import importlib
import pkgutil
from collections.abc import Callable

from forerun.checkpoints.weight_reader import WeightReader
from forerun.errors import ModelError
from forerun.models.model import Model, ModelConfig

Architecture = Callable[[ModelConfig, WeightReader], Model]


def architectures() -> dict[str, Architecture]:
    """Every architecture, by the model_type that names it in a config."""
    found: dict[str, Architecture] = {}
    for module in pkgutil.iter_modules(__path__):
        found |= importlib.import_module(f"{__name__}.{module.name}").MODEL_TYPES
    return found


def architecture_of(config: ModelConfig) -> Architecture:
    known = architectures()
    model_type = str(config.values.get("model_type"))
    if model_type not in known:
        named = config.values.get("architectures") or "no architecture"
        raise ModelError(
            f"{config.name} has the unsupported model type {model_type!r} ({named}); use a model "
            f"of one of these types: {', '.join(known)}."
        )
    return known[model_type]
