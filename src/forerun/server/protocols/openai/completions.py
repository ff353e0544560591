"""/v1/completions: continues or scores text and token ids, or fills in before a suffix."""

from collections.abc import Iterable
from itertools import accumulate
from typing import Any, NamedTuple

from forerun.chat.chat_request import Json
from forerun.engine.detokenizer import Detokenizer
from forerun.engine.input_processor import Prompt
from forerun.engine.request import Request
from forerun.errors import RequestError
from forerun.outputs import Logprob
from forerun.sampling.params import SamplingParams
from forerun.server.protocols.infill.template import require_infill
from forerun.server.protocols.openai.generation import ChoiceDelta, GenerationCall
from forerun.server.protocols.openai.request_params import (
    cache_salt_of,
    check_body,
    prompts_of,
    sampling_params,
)
from forerun.server.protocols.openai.schemas import CompletionBody
from forerun.server.protocols.openai.token_labels import finite
from forerun.server.protocols.served_model import ServedModel


class _Echo(NamedTuple):
    text: str = ""
    offsets: tuple[int, ...] = ()  # where each token of the prompt starts in it


class CompletionCall(GenerationCall):
    """One call of /v1/completions, with one or more prompts."""

    id_prefix = "cmpl"
    reply_object = chunk_object = "text_completion"

    def __init__(self, model: ServedModel, body: CompletionBody) -> None:
        self.adapter = check_body(model, body)
        prompts = prompts_of(body.prompt, "prompt", model.config.max_prompts, cache_salt_of(body))
        defaults = dict(model.defaults)
        if body.model_fields_set & {"max_tokens", "max_completion_tokens"}:
            defaults["max_tokens"] = None  # null asks for as many as fit
        scored = body.prompt_logprobs
        if body.echo and body.logprobs is not None:
            scored = max(scored or 0, body.logprobs)
        elif body.token_limit == 0:
            scored = scored or 0
        params = sampling_params(body, model.config, defaults, prompt_logprobs=scored)
        self._prompts = _around_the_middle(model, body, params) if body.suffix else prompts
        super().__init__(model, body, params, len(prompts))
        self.repeats_prompt = bool(body.echo or body.return_token_ids or scored is not None)
        self._echoes: list[_Echo] = []

    def prepare(self) -> list[Request]:
        adds_special = self.body.add_special_tokens is not False
        requests = self.model.input_processor.requests(
            self._prompts,
            self.params,
            adds_special,
            max_total_tokens=self.model.config.max_reply_size,
        )
        self._echoes = [self._echo(request) if self.body.echo else _Echo() for request in requests]
        return requests

    def choices(self, piece: ChoiceDelta) -> list[Json]:
        echo = self._echoes[piece.index // self.params.n]
        choice = self.common_fields(piece) | {
            "text": echo.text + piece.text if piece.is_first else piece.text,
            "logprobs": None if self.params.logprobs is None else self._logprobs(piece, echo),
        }
        return [choice | self.describe_prompt(piece.output) if piece.is_first else choice]

    def _echo(self, request: Request) -> _Echo:
        """The prompt as it was sent, without any special tokens that the tokenizer added."""
        verbatim = SamplingParams(skip_special_tokens=False)
        detokenizer = Detokenizer(self.model.tokenizer, verbatim, [])
        texts = [detokenizer.push(token) for token in request.prompt_token_ids]
        decoded = "".join(texts) + detokenizer.flush()
        text, start = request.prompt or decoded, max(0, decoded.find(request.prompt or ""))
        if self.params.truncate_prompt_tokens and text not in decoded:
            text = decoded
        starts = accumulate(map(len, texts[:-1]), initial=0)
        return _Echo(text, tuple(min(max(0, offset - start), len(text)) for offset in starts))

    def _logprobs(self, piece: ChoiceDelta, echo: _Echo) -> Json:
        tokens = piece.token_ids
        entries: list[dict[int, Logprob] | None] = [*piece.logprobs]
        offsets = [len(echo.text) + at for at in piece.answer.text_offsets[piece.token_start :]]
        if piece.is_first and self.body.echo:
            tokens = piece.output.prompt_token_ids + tokens
            entries = (piece.output.prompt_logprobs or []) + entries
            offsets = [*echo.offsets, *offsets]
        pairs = list(zip(tokens, entries, strict=True))
        text_of = self.model.tokenizer.token_text
        return {
            "tokens": [
                self.label(token, entry[token].decoded_token if entry else text_of(token))
                for token, entry in pairs
            ],
            "token_logprobs": [finite(entry[token]) if entry else None for token, entry in pairs],
            "top_logprobs": [self._top(token, entry) if entry else None for token, entry in pairs],
            "text_offset": offsets,
        }

    def _top(self, chosen: int, entry: dict[int, Logprob]) -> dict[str, float]:
        """The likeliest tokens in order, and the chosen one even if it is not among them."""
        ranked = sorted(entry, key=lambda token: -entry[token].logprob)
        top: dict[str, float] = {}
        for token in [*ranked[: self.params.logprobs], chosen]:
            top.setdefault(self.label(token, entry[token].decoded_token), finite(entry[token]))
        return top


def _around_the_middle(
    model: ServedModel, body: CompletionBody, params: SamplingParams
) -> Iterable[Prompt]:
    """The prompts that ask for what lies between each text and the suffix. Adds their endings."""
    template = require_infill(model.infill, "suffix")
    if body.echo:
        raise RequestError("Give suffix or echo, not both.", "suffix")
    template.end_at_markers(params)
    given: list[Any] = [body.prompt] if isinstance(body.prompt, str) else body.prompt
    if not isinstance(given[0], str):
        raise RequestError("With suffix, prompt must be text, not token ids.", "prompt")
    # Each holds a copy of the suffix, so they are made as they are tokenized.
    return (template.prompt(prefix, body.suffix or "", cache_salt_of(body)) for prefix in given)
