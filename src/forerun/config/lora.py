"""How users name a LoRA adapter: vLLM's `LoRARequest`, and the words of --lora-modules."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from forerun.config.fields import Option, drop_defaults, unknown_name
from forerun.errors import OptionError

_MODULE_KEYS = "name", "path", "base_model_name", "is_3d_lora_weight"


@dataclass(frozen=True)
class LoRARequest:
    """The adapter that a request runs with: a PEFT folder, or its name on the Hugging Face hub.

    The files decide which adapter it is. The name and the id are only the caller's labels.
    """

    lora_name: str
    lora_int_id: int
    lora_path: str = ""
    base_model_name: str | None = None
    tensorizer_config_dict: None = None
    # These two ask for nothing here: changed files are read again, and shapes show their layout.
    load_inplace: bool = field(default=False, compare=False)
    is_3d_lora_weight: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        Option("", int, low=1).checked("lora_int_id", self.lora_int_id)
        object.__setattr__(self, "lora_path", Option("", str).checked("lora_path", self.lora_path))
        if not self.lora_path:
            raise OptionError(f"The adapter {self.lora_name!r:.80} has no path; give lora_path.")
        drop_defaults(dict(vars(self)), {"tensorizer_config_dict": ()})

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def path(self) -> str:
        return self.lora_path

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id


def named_adapters(modules: Sequence[str] | None) -> dict[str, LoRARequest]:
    """The adapters of --lora-modules, by name. Each word is NAME=PATH, or a JSON object."""
    named: dict[str, LoRARequest] = {}
    for word in filter(None, modules or ()):
        values = _values_of(word)
        name, path, base = (values.get(key) for key in _MODULE_KEYS[:3])
        if not (name and path and all(isinstance(own, str) for own in (name, path, base or ""))):
            raise OptionError(
                f'Each of lora_modules must be NAME=PATH or {{"name": ..., "path": ...}}, not '
                f"{word!r:.200}."
            )
        if name in named:
            raise OptionError(f"lora_modules has two adapters called {name!r:.80}; rename one.")
        named[name] = LoRARequest(name, len(named) + 1, path, base)
    return named


def as_word(module: Any) -> Any:
    """A mapping, as YAML gives it, in the form of a flag's word."""
    return json.dumps(dict(module), default=str) if isinstance(module, Mapping) else module


def _values_of(word: str) -> dict[str, Any]:
    if not word.lstrip().startswith("{"):
        name, _, path = word.partition("=")
        return {"name": name, "path": path}
    try:
        values: dict[str, Any] = json.loads(word)
    except (ValueError, RecursionError) as error:
        raise OptionError(f"lora_modules has {word!r:.200}, not valid JSON ({error}).") from None
    for key in values:
        if key not in _MODULE_KEYS:
            raise unknown_name("key of lora_modules", key, _MODULE_KEYS)
    return values
