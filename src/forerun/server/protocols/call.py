"""One decoded call of a route, in any protocol. Whoever holds it runs its requests."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from forerun.chat.chat_request import Json
from forerun.engine.request import Request
from forerun.outputs import RequestOutput
from forerun.server.http.api_error import ApiError
from forerun.server.protocols.served_model import ServedAdapter


class Call(ABC):
    """A checked body, and the encoder of its reply. Making one is quick."""

    id: str
    sequences: int  # that the engine will run
    adapter: ServedAdapter | None  # that the body names as its model
    is_stream = False
    has_grammar = False  # `prepare` may have to compile one
    repeats_prompt = False  # each choice holds the prompt's text, ids or logprobs
    ends_slowly = False  # its last chunks take long to make, however little is new in them
    may_end_early = False  # `cut` must see its outputs as they grow

    def requests(self) -> list[Request]:
        """What the engine is to run. It may be slow, and may run on any thread."""
        requests = self.prepare()
        if self.adapter:
            for request in requests:
                request.use_adapter(*self.adapter)
        return requests

    @abstractmethod
    def prepare(self) -> list[Request]:
        """Renders, tokenizes and compiles, for `requests`."""

    @abstractmethod
    def reply(self, outputs: list[RequestOutput]) -> Json:
        """The whole reply, from the last output of each request."""

    def cut(self, output: RequestOutput) -> RequestOutput:
        """The output, shortened and finished if it has met an ending that the engine lacks."""
        return output

    def opening(self) -> list[Json]:
        """The chunks that start a stream, before the engine has answered."""
        return []

    def chunks(self, update: dict[int, RequestOutput]) -> Iterator[Json]:
        """A stream's next chunks, from the latest outputs by their request's index."""
        raise NotImplementedError

    def heartbeat(self) -> list[Json]:
        """The chunks that show a silent stream to be alive. Without any, a comment line does."""
        return []

    def failure(self, error: ApiError) -> list[Json]:
        """The chunks that end a failed stream. Without any, the wire format's error event does."""
        return []

    def refuses_in_stream(self, error: Exception) -> bool:
        """Whether clients look for this error of `prepare` in a stream, and not in a status."""
        return False
