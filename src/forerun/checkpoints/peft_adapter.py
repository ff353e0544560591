"""A LoRA adapter as PEFT saves it: adapter_config.json beside safetensors or a pickle."""

import hashlib
import json
import math
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.backends.adapter import LARGEST_RANK
from forerun.checkpoints.repository import Repository
from forerun.checkpoints.settings import Settings
from forerun.checkpoints.stored import StoredTensor
from forerun.checkpoints.tensors import open_file
from forerun.checkpoints.weight_reader import FLOAT_TYPES
from forerun.config.fields import Option
from forerun.errors import ModelError
from forerun.utils.textfiles import read_json_object

_CONFIG = "adapter_config.json"
_WEIGHTS = "adapter_model.safetensors", "adapter_model.bin"
# The name of the adapter follows a factor's where the state dict was saved without PEFT's help.
_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.(?!weight$|bias$)\w+)?(?:\.weight)?")
_WRAPPER = re.compile(r"^base_model\.model\.")
# These describe the training, or which tensors were saved. The tensors speak for themselves.
_IDLE_KEYS = """
    auto_mapping base_model_name_or_path bias ensure_weight_tying eva_config exclude_modules
    fan_in_fan_out inference_mode layers_pattern layers_to_transform loftq_config lora_dropout
    corda_config astra_config lora_ga_config megatron_config megatron_core peft_version
    qalora_group_size revision runtime_config task_type unsloth_fixed velora_config
"""
# Each of these is another method, or replaces part of the model.
_REFUSED_KEYS = """
    alora_invocation_tokens layer_replication lora_bias modules_to_save trainable_token_indices
"""
# The others, such as PiSSA and LoftQ, change the base model's weights too.
_PLAIN_STARTS = True, False, "gaussian", "eva", "orthogonal"


class StoredFactors(NamedTuple):
    """One module's pair of tensors, and their names in the file."""

    a: NDArray[Any]
    b: NDArray[Any]
    a_name: str
    b_name: str
    is_embedding: bool


class _AdapterRepository(Repository):
    """An adapter's files, beside which llama.cpp's converter may have left a GGUF file."""

    def _gguf_filename(self) -> None:
        return None


def adapter_files(name: str, download_dir: str | None) -> tuple[Path, Path]:
    """The config and the weights, from a folder or from the hub."""
    local = os.path.expanduser(name)
    if os.path.isfile(local):
        raise ModelError(f"{name} is a file; give the folder that holds {_CONFIG}.")
    if not os.path.isdir(local) and not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        raise ModelError(f"The adapter {name} does not exist; check the path.")
    repository = _AdapterRepository(name, download_dir=download_dir)
    config = repository.require(_CONFIG)
    if weights := next(filter(None, map(repository.find, _WEIGHTS)), None):
        return config, weights
    raise repository.missing(" or ".join(_WEIGHTS))


class PeftAdapter:
    """An adapter's settings and tensors, by module. Whatever is not plain LoRA is refused."""

    def __init__(self, name: str, config_file: Path, weights_file: Path) -> None:
        self.name = name
        self._config = config = Settings(name, read_json_object(config_file), _CONFIG)
        self._rank = config.size("r", 8)
        self._alpha = config.number("lora_alpha", 8)
        self._ranks = self._patterns("rank_pattern", Option("", int, low=1))
        self._alphas = self._patterns("alpha_pattern", Option("", float))
        self._is_stabilized = config.flag("use_rslora", False)
        self.targets = f"{config.raw('target_modules')} {config.raw('target_parameters')}"
        _check_method(config)
        self._contents = hashlib.sha256()
        self.factors: dict[str, StoredFactors] = {}
        # PEFT also saves the embeddings and LM heads that it adapts. By module, with their names.
        self.copies: dict[str, tuple[str, StoredTensor]] = {}
        self._read(open_file(weights_file))

    @property
    def digest(self) -> str:
        """The same for adapters with the same factors and scales, wherever they lie."""
        settings = self._rank, self._alpha, self._ranks, self._alphas, self._is_stabilized
        digest = self._contents.copy()
        digest.update(json.dumps(settings).encode())
        return digest.hexdigest()

    def scale_of(self, module: str, rank: int, tensor_name: str) -> float:
        """The factor of b @ a, for a module or parameter whose tensors have this rank."""
        expected = _setting_for(module, self._ranks, self._rank)
        if rank != expected:
            raise self.misfit(tensor_name, f"its rank is {rank}, and {_CONFIG} gives {expected}")
        if rank > LARGEST_RANK:
            raise self.misfit(tensor_name, f"its rank is {rank}, and the most is {LARGEST_RANK}")
        alpha = _setting_for(module, self._alphas, self._alpha)
        return alpha / (math.sqrt(rank) if self._is_stabilized else rank)

    def misfit(self, tensor_name: str, reason: str) -> ModelError:
        return ModelError(f"The adapter {self.name} cannot apply {tensor_name[:200]}: {reason}.")

    def _patterns(self, key: str, kind: Option) -> dict[str, float]:
        section = self._config.section(key)
        for pattern in section.values:
            try:
                re.compile(f"({pattern})")
            except re.error as error:
                raise ModelError(
                    f"The {key} of {self.name} has {pattern!r:.80}, which is not a regular "
                    f"expression ({error.msg})."
                ) from None
        return {pattern: section.get(pattern, None, kind) for pattern in section.values}

    def _read(self, tensors: dict[str, StoredTensor]) -> None:
        names: dict[tuple[str, bool], dict[str, str]] = {}
        for name, tensor in sorted(tensors.items()):
            own = _WRAPPER.sub("", name)
            if len(tensor.shape) != 2 or tensor.dtype not in (*FLOAT_TYPES, "float64"):
                raise self.misfit(name, "only matrices of floats are supported")
            if match := _FACTOR.fullmatch(own):
                pair = names.setdefault((match[1], bool(match[2])), {})
                if pair.setdefault(match[3], name) != name:
                    raise self.misfit(name, f"the file also holds {pair[match[3]][:200]}")
            else:
                self.copies[re.sub(r"(\.base_layer)?\.weight$", "", own)] = name, tensor
        for (module, is_embedding), pair in names.items():
            if len(pair) < 2 or module in self.factors:
                raise self.misfit(min(pair.values()), "each module needs one A and one B")
            a, b = (self._values_of(pair[part], tensors[pair[part]]) for part in "AB")
            self.factors[module] = StoredFactors(a, b, pair["A"], pair["B"], is_embedding)

    def _values_of(self, name: str, tensor: StoredTensor) -> NDArray[np.float32]:
        values = np.ascontiguousarray(tensor.read(), np.float32)
        if not values.size or not np.isfinite(values).all():
            raise self.misfit(name, "it is empty, or holds values that are not finite")
        self._contents.update(json.dumps([name, values.shape]).encode())
        self._contents.update(values.data)
        return values


def _check_method(config: Settings) -> None:
    config.allow_only("peft_type", "LORA")
    config.allow_only("init_lora_weights", *_PLAIN_STARTS)
    config.ignore(*_IDLE_KEYS.split())
    unknown = []
    for path, value in config.unread().items():
        # PEFT switches each variant on with a key of one of these two forms.
        is_variant = path[0].startswith("use_") or path[0].endswith("_config")
        if value and (is_variant or path[0] in _REFUSED_KEYS.split()):
            raise ModelError(
                f"The adapter {config.name} sets {path[0][:80]} to {str(value)[:80]}, which is not "
                "supported; merge it into the model with PEFT instead."
            )
        unknown += [path] if value else []
    config.warn_of(unknown)


def _setting_for(module: str, patterns: dict[str, float], usual: float) -> float:
    """That of the first pattern that matches the module's name, or its end after a dot."""
    matching = (own for key, own in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module))
    return next(matching, usual)
