"""Turns a prompt and its options into a request, or refuses it before any work is done."""

import itertools
import random
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from forerun.checkpoints.tokenizer import Tokenizer, TooManyTokens
from forerun.config.engine import EngineConfig
from forerun.core.sequence import Sequence
from forerun.engine.detokenizer import Detokenizer
from forerun.engine.generation_defaults import sampling_defaults, suppressed_tokens
from forerun.engine.output_processor import CompletionState
from forerun.engine.pooling import Pooler
from forerun.engine.request import Request
from forerun.engine.stop_strings import StopScope
from forerun.errors import ContextLengthError, RequestError
from forerun.sampling.grammars import Grammars
from forerun.sampling.params import SamplingParams
from forerun.sampling.reasoning import THINK_TAGS, ReasoningFormat
from forerun.sampling.sampler import Sampler, SamplingRules
from forerun.sampling.thinking_budget import ThinkingBudget


class RenderedPrompt(NamedTuple):
    """A prompt's text, with the ranges in it that spell a marker but must stay text."""

    text: str
    literal: Collection[tuple[int, int]] = ()
    cache_salt: str | None = None


class _Tokenized(NamedTuple):
    text: str | None
    tokens: list[int]
    cache_salt: str | None


# Text, ids, {"prompt": text} or {"prompt_token_ids": ids}. A mapping may have a "cache_salt".
Prompt = str | list[int] | Mapping[str, Any] | RenderedPrompt

# The format of an answer's reasoning, and whether the prompt has opened it.
_Reasoning = tuple[ReasoningFormat, bool]

_TAG_TOKENS = 16  # hold a tag and the blanks after it
_PROMPT_KEYS = {"prompt", "prompt_token_ids", "cache_salt", "type"}
_NOT_A_PROMPT = 'A prompt must be text or {"prompt_token_ids": [...]}.'
# Odd, so that no two choices of a request share a seed.
_CHOICE_STRIDE = 0xD1B54A32D192ED03
# A prediction is cut to this many characters for each token of the context.
_PREDICTION_CHARACTERS = 8


class InputProcessor:
    """Makes requests. It touches nothing that the step loop does, so any thread may use it."""

    def __init__(
        self,
        config: EngineConfig,
        tokenizer: Tokenizer,
        generation_config: Mapping[str, Any],
        vocab_size: int,
        max_model_len: int,
        has_lm_head: bool = True,
    ) -> None:
        self.tokenizer = tokenizer
        self.generation_config = generation_config
        self.vocab_size = vocab_size
        self.max_model_len = max_model_len
        self._max_logprobs = config.max_logprobs
        self._pooling = config.pooling if config.task == "embed" or not has_lm_head else None
        self._has_lm_head = has_lm_head
        eos = generation_config.get("eos_token_id")
        listed = [*(eos if isinstance(eos, list) else [eos]), tokenizer.eos_token_id]
        self.eos_token_ids = {token for token in listed if isinstance(token, int)}
        self._suppressed = suppressed_tokens(generation_config, vocab_size)
        self.grammars = Grammars(tokenizer, vocab_size, self.eos_token_ids)
        # The system's generator has no state for forked processes to share.
        self._seeds = random.SystemRandom() if config.seed is None else random.Random(config.seed)
        self._ids = itertools.count()

    def model_defaults(self) -> dict[str, Any]:
        """The sampling options that the model's makers recommend."""
        return sampling_defaults(self.generation_config)

    def request(
        self, prompt: Prompt, params: SamplingParams, add_special_tokens: bool = True
    ) -> Request:
        return self.requests([prompt], params, add_special_tokens)[0]

    def requests(
        self,
        prompts: Iterable[Prompt],
        params: SamplingParams,
        add_special_tokens: bool = True,
        shown: Collection[int] = (),
        stop_scope: StopScope | None = None,
        max_total_tokens: int | None = None,
        reasoning: _Reasoning | None = None,
    ) -> list[Request]:
        """Tokenizes the prompts, and makes a request of each.

        The options are checked and prepared once, however many prompts share them.

        The special tokens in `shown` appear in the text even where others are skipped. Each
        choice holds a copy of its prompt, and `max_total_tokens` limits the sum of those.
        `reasoning` is for a thinking budget, which by default looks for <think> tags.
        """
        params = self.checked(params)
        tokenized = self._tokenized(prompts, params, add_special_tokens, max_total_tokens)
        return self._requests(tokenized, params, shown, stop_scope, reasoning)

    def embedding_requests(
        self,
        prompts: Iterable[Prompt],
        truncate_to: int | None = None,
        add_special_tokens: bool = True,
        dimensions: int | None = None,
        max_total_tokens: int | None = None,
    ) -> list[Request]:
        if not self._pooling:
            raise RequestError('Embeddings are off; start with --task embed, or task="embed".')
        # Like a prompt that is only scored, each generates nothing and reads no cache.
        params = SamplingParams(
            max_tokens=0, prompt_logprobs=0, seed=0, truncate_prompt_tokens=truncate_to
        )
        tokenized = self._tokenized(prompts, params, add_special_tokens, max_total_tokens)
        requests = self._requests(tokenized, params)
        for request in requests:
            request.pooler = Pooler(self._pooling, len(request.prompt_token_ids), dimensions)
        return requests

    def checked(self, params: SamplingParams) -> SamplingParams:
        """A copy of options that this model can serve."""
        if not self._has_lm_head:
            raise RequestError(
                "This model has no LM head, so it gives embeddings only; use /v1/embeddings or "
                "LLM.embed."
            )
        if not isinstance(params, SamplingParams):
            raise RequestError("sampling_params must be a SamplingParams, or a list of them.")
        params = params.clone()
        for name in ("logprobs", "prompt_logprobs"):
            if (getattr(params, name) or 0) > self._max_logprobs:
                raise RequestError(
                    f"{name} must be at most {self._max_logprobs}; lower it or raise max_logprobs."
                )
        for name in ("logit_bias", "allowed_token_ids", "stop_token_ids"):
            self.check_ids(name, list(getattr(params, name) or ()))
        return params

    def check_ids(self, name: str, token_ids: list[int]) -> None:
        for token in token_ids:
            if not isinstance(token, int | np.integer) or not 0 <= token < self.vocab_size:
                raise RequestError(
                    f"{name} holds the token id {token!r:.40}, outside the vocabulary; use ids "
                    f"from 0 to {self.vocab_size - 1}."
                )

    def _tokenized(
        self,
        prompts: Iterable[Prompt],
        params: SamplingParams,
        add_special_tokens: bool,
        max_total_tokens: int | None,
    ) -> list[_Tokenized]:
        tokenized, total = [], 0
        for prompt in prompts:
            tokenized.append(self._tokens_of(prompt, params, add_special_tokens))
            total += len(tokenized[-1].tokens) * (params.best_of or params.n)
            if max_total_tokens is not None and total > max_total_tokens:
                raise RequestError(
                    f"The prompts hold more than {max_total_tokens:,} tokens over all their "
                    "choices; send fewer prompts, lower n or raise --max-reply-size."
                )
        return tokenized

    def _requests(
        self,
        tokenized: list[_Tokenized],
        params: SamplingParams,
        shown: Collection[int] = (),
        stop_scope: StopScope | None = None,
        reasoning: _Reasoning | None = None,
    ) -> list[Request]:
        form = params.structured_outputs
        grammar = self.grammars.compiled(form) if form else None
        rules = SamplingRules(
            params, self.tokenizer, self.vocab_size, self.eos_token_ids, grammar, self._suppressed
        )
        prediction = self._prediction_tokens(params.prediction)
        stop_tokens = self._stop_tokens(params, shown)
        requests = []
        for text, tokens, cache_salt in tokenized:
            budget = self._thinking_budget(params, tokens, reasoning)
            choices = [
                CompletionState(
                    sequence,
                    Detokenizer(self.tokenizer, params, tokens, shown),
                    stop_tokens,
                    stop_scope,
                )
                for sequence in self._sequences(tokens, rules, prediction, budget)
            ]
            requests.append(Request(str(next(self._ids)), text, tokens, params, choices))
            if cache_salt is not None:
                requests[-1].isolate(f"cache_salt {cache_salt}")
        return requests

    def _thinking_budget(
        self, params: SamplingParams, prompt: list[int], reasoning: _Reasoning | None
    ) -> ThinkingBudget | None:
        if params.thinking_token_budget is None:
            return None
        if not reasoning:
            ending = self.tokenizer.decode(prompt[-_TAG_TOKENS:]).rstrip()
            reasoning = THINK_TAGS, ending.endswith(THINK_TAGS.opener)
        return ThinkingBudget(params.thinking_token_budget, *reasoning, self.tokenizer)

    def _sequences(
        self,
        tokens: list[int],
        rules: SamplingRules,
        prediction: list[int],
        budget: ThinkingBudget | None,
    ) -> list[Sequence]:
        params = rules.params
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        wanted = self.max_model_len if params.max_tokens is None else params.max_tokens
        wanted = min(wanted, self.generation_config.get("max_new_tokens") or wanted)
        max_length = min(self.max_model_len, len(tokens) + wanted)
        sequences: list[Sequence] = []
        for index in range(params.best_of or params.n):
            own_tokens = tokens.copy()
            sampler = Sampler(rules, own_tokens, (seed + index * _CHOICE_STRIDE) % 2**64, budget)
            sequence = Sequence(own_tokens, len(tokens), max_length, sampler, prediction)
            sequence.leader = sequences[0] if sequences else None
            sequence.reads_cache = index > 0 or params.prompt_logprobs is None
            sequences.append(sequence)
        return sequences

    def _stop_tokens(self, params: SamplingParams, shown: Collection[int]) -> dict[int, str]:
        """The special tokens that a stop string spells out, but that the answer's text skips."""
        if not (params.stop and params.skip_special_tokens):
            return {}
        tokenizer = self.tokenizer
        spelt = {stop[a:b] for stop in params.stop for a, b in tokenizer.find_markers(stop)}
        texts = {tokenizer.vocabulary[text]: text for text in spelt if text in tokenizer.vocabulary}
        skipped = tokenizer.special_ids.intersection(texts).difference(shown)
        return {token: texts[token] for token in skipped}

    def _tokens_of(
        self, prompt: Prompt, params: SamplingParams, add_special_tokens: bool
    ) -> _Tokenized:
        (text, literal, cache_salt), tokens = _parts_of(prompt)
        room = self.max_model_len - (params.max_tokens != 0)
        keep = params.truncate_prompt_tokens
        if keep == -1:  # what fits beside the whole answer; if nothing does, nothing is cut
            keep = max(0, min(room, self.max_model_len - (params.max_tokens or 0)))

        if tokens is None:
            last = min(keep, room + 1) if keep else None
            try:
                tokens = text and self.tokenizer.encode(
                    text, add_special_tokens, literal, limit=room, last=last
                )
            except TooManyTokens as error:
                raise self.too_long(error.count, error.exact and not last) from None
        tokens = tokens[-keep:] if keep else tokens
        if len(tokens) == 0:
            raise RequestError("The prompt is empty; give at least one token.")
        if len(tokens) > room:
            raise self.too_long(len(tokens), is_exact=True)
        self.check_ids("The prompt", list(tokens))
        return _Tokenized(text or None, list(map(int, tokens)), cache_salt)

    def too_long(self, count: int, is_exact: bool) -> ContextLengthError:
        """The error for a long prompt. Clients look in it for OpenAI's first sentence or code."""
        length, size = self.max_model_len, f"{count:,}" if is_exact else f"at least {count:,}"
        return ContextLengthError(
            f"This model's maximum context length is {length} tokens. The prompt of {size} tokens "
            f"is too long to leave room for an answer within {length} "
            f"({ContextLengthError.code}); shorten it, set truncate_prompt_tokens or raise "
            "max_model_len."
        )

    def _prediction_tokens(self, prediction: str | None) -> list[int]:
        if not prediction:
            return []
        text = prediction[: self.max_model_len * _PREDICTION_CHARACTERS]
        tokens = self.tokenizer.encode(text.encode(errors="replace").decode(), False)
        return [token for token in tokens if token < self.vocab_size]


def is_token_list(given: Any) -> bool:
    """Whether it is one prompt's ids, and not a list of prompts."""
    return isinstance(given, list) and bool(given) and isinstance(given[0], int | np.integer)


def _parts_of(prompt: Prompt) -> tuple[RenderedPrompt, Any]:
    """Any form of prompt as its text, which may be empty, and its ids or None."""
    if isinstance(prompt, str | RenderedPrompt):
        return RenderedPrompt(prompt) if isinstance(prompt, str) else prompt, None
    if is_token_list(prompt):
        return RenderedPrompt(""), prompt
    if not isinstance(prompt, Mapping):
        raise RequestError(_NOT_A_PROMPT)
    given = {key: value for key, value in prompt.items() if value is not None}
    if others := [key for key in given if key not in _PROMPT_KEYS]:
        raise RequestError(f"{_NOT_A_PROMPT} The key {others[0]!r:.40} is not supported.")
    text, tokens = given.get("prompt", ""), given.get("prompt_token_ids")
    has_ids = isinstance(tokens, list | tuple | range | np.ndarray)
    if not (isinstance(text, str) and (has_ids or (tokens is None and "prompt" in given))):
        raise RequestError(_NOT_A_PROMPT)
    salt = given.get("cache_salt")
    if salt is not None and not (isinstance(salt, str) and salt):
        raise RequestError("cache_salt must be text that is not empty.", "cache_salt")
    return RenderedPrompt(text, cache_salt=salt), tokens
