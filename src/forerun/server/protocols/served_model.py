"""A loaded model as the protocols see it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from forerun.backends.adapter import Adapter
from forerun.chat.chat_model import ChatModel
from forerun.config.engine import EngineConfig
from forerun.config.lora import LoRARequest, named_adapters
from forerun.config.server import ServerConfig
from forerun.engine.adapter_store import read_adapter
from forerun.engine.engine import Engine
from forerun.errors import OptionError, UnknownModelError
from forerun.server.protocols.infill.template import InfillTemplate
from forerun.server.protocols.openai.token_labels import TokenLabels


class ServedAdapter(NamedTuple):
    """An adapter of --lora-modules, which stays as it was read at the start."""

    wanted: LoRARequest
    adapter: Adapter


def check_adapters(engine_config: EngineConfig, config: ServerConfig) -> dict[str, str]:
    """Refuses whatever adapter can be refused before the model is loaded. Returns their digests."""
    digests = {}
    for name, wanted in named_adapters(config.lora_modules).items():
        if name in (config.served_model_name or [engine_config.model]):
            raise OptionError(f"The adapter {name!r:.80} has the model's own name; rename it.")
        digests[name] = read_adapter(wanted.lora_path, engine_config).digest
    return digests


class ServedModel:
    """A model's names, limits and conversation layer. `defaults` are the sampling options that a
    request gets unless it gives its own; without them, the generation config's serve."""

    def __init__(
        self, engine: Engine, config: ServerConfig, defaults: Mapping[str, Any] | None = None
    ) -> None:
        self.config = config
        self.engine_config = engine.config
        self.input_processor = engine.input_processor
        self.tokenizer = engine.tokenizer
        self.names = config.served_model_name or [engine.config.model]
        self.adapters = {
            name: ServedAdapter(wanted, engine.adapters.get(wanted.lora_path))
            for name, wanted in named_adapters(config.lora_modules).items()
        }
        self.defaults = dict(
            self.input_processor.model_defaults() if defaults is None else defaults
        )
        self.chat = ChatModel(self.input_processor, config)
        self.infill = InfillTemplate.of(self.tokenizer)
        self.token_labels = TokenLabels(self.tokenizer)

    def serves(self, name: str) -> bool:
        return name in self.names or name in self.adapters

    def check_name(self, name: str) -> None:
        if not self.serves(name):
            others = ", or an adapter of /v1/models" if self.adapters else ""
            raise UnknownModelError(
                f"The model {name[:200]!r} does not exist; use {self.names[0]!r}{others}.", "model"
            )
