"""The size of a reply, in tokens. It stands for the memory that a call holds until it is sent."""

from dataclasses import dataclass

from forerun.engine.request import Request
from forerun.outputs import RequestOutput

TOKEN_BYTES = 32
# What other things count as, by their memory against a token's.
LOGPROB = 8
_CHOICE = 64
_EMBEDDING = 2048
_ECHOED_CHARACTERS = 16  # so many count as one


@dataclass(frozen=True)
class ReplySize:
    """The part of a reply that answers one request."""

    request: Request
    fixed: int  # before any token is generated
    per_token: int

    @classmethod
    def of(cls, request: Request, repeats_prompt: bool) -> "ReplySize":
        """Sizes one request's part of a reply.

        With `repeats_prompt`, each choice of the reply holds the prompt's text and logprobs.
        """
        params, prompt = request.params, len(request.prompt_token_ids)
        fixed = len(request.choices) * (_CHOICE + prompt)  # each sequence has its own copy
        if request.pooler:
            return cls(request, fixed + _EMBEDDING, 0)
        shown = prompt * _logprobs_size(params.prompt_logprobs)
        if repeats_prompt:
            shown = params.n * (shown + len(request.prompt or "") // _ECHOED_CHARACTERS)
        top = (params.logprobs or 0) if request.picks_best else params.logprobs
        return cls(request, fixed + shown, 1 + _logprobs_size(top))

    @property
    def asked(self) -> int:
        """The size if each choice uses its `max_tokens`. Without that option, `least`."""
        return self.least if self.request.params.max_tokens is None else self._with(self._room)

    @property
    def least(self) -> int:
        params = self.request.params
        return self._with(self._room if params.ignore_eos else min(self._room, params.min_tokens))

    @property
    def so_far(self) -> int:
        generated = sum(choice.sequence.generated for choice in self.request.choices)
        return self.fixed + self.per_token * generated

    def in_output(self, output: RequestOutput) -> int:
        return self.fixed + self.per_token * sum(len(each.token_ids) for each in output.outputs)

    @property
    def _room(self) -> int:
        sequence = self.request.choices[0].sequence
        return sequence.max_length - sequence.prompt_length

    def _with(self, tokens_a_choice: int) -> int:
        return self.fixed + self.per_token * tokens_a_choice * len(self.request.choices)


def _logprobs_size(top: int | None) -> int:
    """The size of one position's logprobs: the chosen token's, and the top ones."""
    return 0 if top is None else LOGPROB * (top + 1)
