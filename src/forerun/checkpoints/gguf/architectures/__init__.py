"""One file for each family. A file's ARCHITECTURES says which GGUF files it translates."""

import importlib
import pkgutil
from collections.abc import Callable

from forerun.checkpoints.gguf.header import GgufModel
from forerun.checkpoints.gguf.translation import Translation
from forerun.errors import ModelError


def translation_of(model: GgufModel) -> Translation:
    known: dict[str, Callable[[GgufModel, str], Translation]] = {}
    for module in pkgutil.iter_modules(__path__):
        known |= importlib.import_module(f"{__name__}.{module.name}").ARCHITECTURES
    architecture = str(model.metadata.values.get("general.architecture"))
    if architecture not in known:
        raise ModelError(
            f"{model.metadata.name} has the unsupported architecture {architecture!r}; use a GGUF "
            f"file of one of these: {', '.join(known)}."
        )
    return known[architecture](model, architecture)
