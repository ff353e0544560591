"""A conversation that goes on for as long as its user likes."""

from forerun.chat.chat_model import ChatModel, PreparedChat
from forerun.chat.chat_request import ChatRequest, Message
from forerun.chat.events import fold
from forerun.errors import ContextLengthError
from forerun.outputs import CompletionOutput
from forerun.sampling.params import SamplingParams

# The share of the context that a prompt must leave for its answer, unless max_tokens is less.
_ANSWER_SHARE = 0.25
# Dropping a turn spoils the cached prefix, so once it is needed, this share is kept free as well.
_SPARE_SHARE = 0.25


class Conversation:
    """Keeps the system prompt, and as many of the latest turns as fit the context."""

    def __init__(
        self, model: ChatModel, params: SamplingParams, context: int, system_prompt: str | None
    ) -> None:
        self._model = model
        self._params = params
        self._opening = [Message("system", [system_prompt])] if system_prompt else []
        self._turns: list[tuple[Message, Message]] = []
        self._most_tokens = context - min(params.max_tokens or context, _ANSWER_SHARE * context)
        self._spare_tokens = _SPARE_SHARE * context

    def clear(self) -> None:
        self._turns = []

    def ask(self, question: str) -> tuple[PreparedChat, int]:
        """Prepares the next turn's request, and says how many of the oldest turns were dropped to
        fit.

        A question that is too long by itself is refused, and then none is dropped.
        """
        turns = self._turns
        for dropped in range(len(turns) + 1):
            kept = turns[dropped:]
            messages = [*self._opening, *(message for turn in kept for message in turn)]
            request = ChatRequest([*messages, Message("user", [question])])
            try:
                prepared = self._model.prepare(request, self._params)
            except ContextLengthError:
                if kept:
                    continue
                raise
            spare = self._spare_tokens if dropped and len(kept) > 1 else 0
            if len(prepared.request.prompt_token_ids) + spare <= self._most_tokens:
                break
        self._turns = kept
        return prepared, dropped

    def record(self, question: str, prepared: PreparedChat, output: CompletionOutput) -> None:
        """Adds a finished turn to the history.

        The template decides whether later prompts show the answer's reasoning.
        """
        answer = fold(prepared.events().read(output))
        said = Message("assistant", [answer.text], answer.reasoning)
        self._turns.append((Message("user", [question]), said))
