"""A loaded model as the protocols see it."""

from collections.abc import Mapping
from typing import Any

from forerun.chat.chat_model import ChatModel
from forerun.config.server import ServerConfig
from forerun.engine.engine import Engine
from forerun.errors import UnknownModelError
from forerun.server.protocols.infill.template import InfillTemplate
from forerun.server.protocols.openai.token_labels import TokenLabels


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
        self.defaults = dict(
            self.input_processor.model_defaults() if defaults is None else defaults
        )
        self.chat = ChatModel(self.input_processor, config)
        self.infill = InfillTemplate.of(self.tokenizer)
        self.token_labels = TokenLabels(self.tokenizer)

    def check_name(self, name: str) -> None:
        if name not in self.names:
            raise UnknownModelError(
                f"The model {name[:200]!r} does not exist; use {self.names[0]!r}.", "model"
            )
