"""A model's settings and weights, whichever kind of files hold them."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from forerun.checkpoints.quantized.catalog import quantization_settings, scheme_of
from forerun.checkpoints.repository import Repository
from forerun.checkpoints.settings import Settings
from forerun.checkpoints.stored import StoredTensor
from forerun.checkpoints.tensors import open_file, weight_files
from forerun.checkpoints.weight_reader import FLOAT_TYPES, ShapeReader, WeightReader
from forerun.utils.pinned_file import PinnedFile
from forerun.utils.textfiles import read_json_object

# The keys of config.json that a checkpoint reads for itself. The model reads the rest.
_OWN_KEYS = ("quantization_config", "eos_token_id")


class Checkpoint(Protocol):
    """A model's config, generation config and weights, in any file format."""

    config: Mapping[str, Any]  # in the words of config.json
    method: str | None  # how it is stored, as --quantization spells it; None for plain floats
    is_quantized: bool
    stored_type: str  # what most of its weights are, such as bfloat16, gptq or Q4_K

    @property
    def files(self) -> list[Path]:
        """The files of weights, downloaded if need be."""

    @property
    def stamps(self) -> list[str]:
        """What tells those files' contents from others, as it was before they were opened."""

    def generation_config(self) -> dict[str, Any]: ...

    def shapes(self) -> WeightReader:
        """A reader for sizing the model, with as little downloading as the format allows."""

    def weights(self) -> WeightReader: ...


class _Stored(Protocol):
    """A checkpoint, or a drafter's."""

    @property
    def files(self) -> Sequence[Path]: ...

    @property
    def config(self) -> Mapping[str, Any]: ...


def identity_of(checkpoint: _Stored, stamps: list[str] | None = None) -> str:
    """A text that changes whenever the checkpoint does. No weights are read for it.

    `stamps` are those of its files when they were opened, in case they have been replaced since.
    """
    stamps = stamps or [PinnedFile(path).stamp for path in checkpoint.files]
    return json.dumps([stamps, checkpoint.config], sort_keys=True)


class FolderCheckpoint:
    """config.json beside safetensors or pickles, as transformers saves a model."""

    def __init__(self, repository: Repository, overrides: Mapping[str, Any]) -> None:
        self._repository = repository
        values = read_json_object(repository.require("config.json"))
        values |= {key: overrides[key] for key in _OWN_KEYS if key in overrides}
        self._quantization = quantization_settings(repository, Settings(repository.name, values))
        self.scheme = scheme_of(self._quantization)
        self.config: Mapping[str, Any] = values | {"quantization_config": self._quantization.values}
        self.method = self.scheme.method if self.scheme else None
        self.is_quantized = self.scheme is not None
        float_type = self._setting("dtype") or self._setting("torch_dtype")
        self._float_type = float_type if float_type in FLOAT_TYPES else "float16"
        self.stored_type = self.method or self._float_type

    @cached_property
    def files(self) -> list[Path]:
        return weight_files(self._repository, any_name=self.is_quantized)

    @cached_property
    def stamps(self) -> list[str]:
        return [PinnedFile(path).stamp for path in self.files]

    def generation_config(self) -> dict[str, Any]:
        eos = {"eos_token_id": self._setting("eos_token_id")}
        return eos | self._repository.json("generation_config.json")

    def shapes(self) -> WeightReader:
        return ShapeReader(self._repository.name, self._float_type, self.scheme)

    def weights(self) -> WeightReader:
        tensors: dict[str, StoredTensor] = {}
        for path, _ in zip(self.files, self.stamps, strict=True):  # stamped first
            tensors |= open_file(path)
        return WeightReader(self._repository.name, tensors, self.scheme)

    def _setting(self, key: str) -> Any:
        """A key of the config, or else of a multimodal config's `text_config`."""
        value, text = self.config.get(key), self.config.get("text_config")
        return text.get(key) if value is None and isinstance(text, dict) else value
