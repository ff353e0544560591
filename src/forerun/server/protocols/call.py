"""One decoded call of a route, in any protocol. Whoever holds it runs its requests."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from forerun.chat.chat_request import Json
from forerun.engine.request import Request
from forerun.outputs import RequestOutput


class Call(ABC):
    """A checked body, and the encoder of its reply. Making one is quick."""

    id: str
    sequences: int  # that the engine will run
    is_stream = False
    has_grammar = False  # `prepare` may have to compile one
    repeats_prompt = False  # each choice holds the prompt's text, ids or logprobs

    @abstractmethod
    def prepare(self) -> list[Request]:
        """Renders, tokenizes and compiles. It may be slow, and may run on any thread."""

    @abstractmethod
    def reply(self, outputs: list[RequestOutput]) -> Json:
        """The whole reply, from the last output of each request."""

    def chunks(self, update: dict[int, RequestOutput]) -> Iterator[Json]:
        """A stream's next chunks, from the latest outputs by their request's index."""
        raise NotImplementedError
