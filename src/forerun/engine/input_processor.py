"""Turns a prompt and its options into a request, or refuses it before any work is done."""

import itertools
import random
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from forerun.checkpoints.tokenizer import Tokenizer
from forerun.config.engine import EngineConfig
from forerun.core.sequence import Sequence
from forerun.engine.detokenizer import Detokenizer
from forerun.engine.output_processor import CompletionState
from forerun.engine.pooling import Pooler
from forerun.engine.request import Request
from forerun.errors import RequestError
from forerun.sampling.grammars import Grammars
from forerun.sampling.params import SamplingParams
from forerun.sampling.sampler import Sampler, SamplingRules

# Text, {"prompt": text} or {"prompt_token_ids": ids}.
Prompt = str | Mapping[str, Any]

_GENERATION_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
# Odd, so that no two choices of a request share a seed.
_CHOICE_STRIDE = 0xD1B54A32D192ED03
# A prediction is cut to this many characters for each token of the context.
_PREDICTION_CHARACTERS = 8


class InputProcessor:
    """Touches nothing that the step loop does, so it may run on another thread."""

    def __init__(
        self,
        config: EngineConfig,
        tokenizer: Tokenizer,
        generation_config: Mapping[str, Any],
        vocab_size: int,
        max_model_len: int,
    ) -> None:
        self.tokenizer = tokenizer
        self.generation_config = generation_config
        self.vocab_size = vocab_size
        self.max_model_len = max_model_len
        self._max_logprobs = config.max_logprobs
        self._pooling = config.pooling if config.task == "embed" else None
        eos = generation_config.get("eos_token_id")
        listed = [*(eos if isinstance(eos, list) else [eos]), tokenizer.eos_token_id]
        self._eos_token_ids = {token for token in listed if isinstance(token, int)}
        self.grammars = Grammars(tokenizer, vocab_size, self._eos_token_ids)
        # The system's generator has no state for forked processes to share.
        self._seeds = random.SystemRandom() if config.seed is None else random.Random(config.seed)
        self._ids = itertools.count()

    def model_defaults(self) -> dict[str, Any]:
        """The sampling options that the model's makers recommend."""
        config = self.generation_config
        return {name: config[name] for name in _GENERATION_DEFAULTS if config.get(name) is not None}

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
    ) -> list[Request]:
        """The options are checked and prepared once, however many prompts share them.

        The special tokens in `shown` appear in the text even where others are skipped.
        """
        if not isinstance(params, SamplingParams):
            raise RequestError("sampling_params must be a SamplingParams, or a list of them.")
        params = params.clone()
        self._check_params(params)
        tokenized = [self._tokens_of(prompt, params, add_special_tokens) for prompt in prompts]
        form = params.structured_outputs
        grammar = self.grammars.compiled(form) if form else None
        rules = SamplingRules(params, self.tokenizer, self.vocab_size, self._eos_token_ids, grammar)
        prediction = self._prediction_tokens(params.prediction)
        requests = []
        for text, tokens in tokenized:
            choices = self._choices(tokens, rules, prediction, shown)
            requests.append(Request(str(next(self._ids)), text, tokens, params, choices))
        return requests

    def embedding_requests(
        self,
        prompts: Iterable[Prompt],
        truncate_to: int | None = None,
        add_special_tokens: bool = True,
    ) -> list[Request]:
        if not self._pooling:
            raise RequestError('Embeddings are off; start with --task embed, or task="embed".')
        # Like a prompt that is only scored, each generates nothing and reads no cache.
        params = SamplingParams(
            max_tokens=0, prompt_logprobs=0, seed=0, truncate_prompt_tokens=truncate_to
        )
        requests = self.requests(prompts, params, add_special_tokens)
        for request in requests:
            request.pooler = Pooler(self._pooling, len(request.prompt_token_ids))
        return requests

    def _choices(
        self, tokens: list[int], rules: SamplingRules, prediction: list[int], shown: Collection[int]
    ) -> list[CompletionState]:
        params = rules.params
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        wanted = self.max_model_len if params.max_tokens is None else params.max_tokens
        max_length = min(self.max_model_len, len(tokens) + wanted)
        choices: list[CompletionState] = []
        for index in range(params.best_of or params.n):
            own_tokens = tokens.copy()
            sampler = Sampler(rules, own_tokens, (seed + index * _CHOICE_STRIDE) % 2**64)
            sequence = Sequence(own_tokens, len(tokens), max_length, sampler, prediction)
            sequence.leader = choices[0].sequence if choices else None
            sequence.reads_cache = index > 0 or params.prompt_logprobs is None
            choices.append(
                CompletionState(sequence, Detokenizer(self.tokenizer, params, tokens, shown))
            )
        return choices

    def _check_params(self, params: SamplingParams) -> None:
        for name in ("logprobs", "prompt_logprobs"):
            if (getattr(params, name) or 0) > self._max_logprobs:
                raise RequestError(
                    f"{name} must be at most {self._max_logprobs}; lower it or raise max_logprobs."
                )
        for name in ("logit_bias", "allowed_token_ids", "stop_token_ids"):
            self.check_ids(name, list(getattr(params, name) or ()))

    def check_ids(self, name: str, token_ids: list[int]) -> None:
        for token in token_ids:
            if not isinstance(token, int | np.integer) or not 0 <= token < self.vocab_size:
                raise RequestError(
                    f"{name} holds the token id {token!r:.40}, outside the vocabulary; use ids "
                    f"from 0 to {self.vocab_size - 1}."
                )

    def _tokens_of(
        self, prompt: Prompt, params: SamplingParams, add_special_tokens: bool
    ) -> tuple[str | None, list[int]]:
        fields = {"prompt": prompt} if isinstance(prompt, str) else prompt
        if not isinstance(fields, Mapping) or set(fields) - {"prompt", "prompt_token_ids"}:
            raise RequestError('A prompt must be text or {"prompt_token_ids": [...]}.')
        text, tokens = fields.get("prompt"), fields.get("prompt_token_ids")
        room = self.max_model_len - (params.max_tokens != 0)
        keep = room if params.truncate_prompt_tokens == -1 else params.truncate_prompt_tokens

        if tokens is None and isinstance(text, str):
            longest_text = self.max_model_len * self.tokenizer.longest_token
            if len(text) > longest_text and not keep:
                raise self._too_long(f"{len(text):,} characters")
            tokens = self.tokenizer.encode(text[-longest_text:], add_special_tokens) if text else []
        if not isinstance(tokens, list | tuple | range | np.ndarray):
            raise RequestError('A prompt must be text or {"prompt_token_ids": [...]}.')
        tokens = tokens[-keep:] if keep else tokens
        if len(tokens) == 0:
            raise RequestError("The prompt is empty; give at least one token.")
        if len(tokens) > room:
            raise self._too_long(f"{len(tokens):,} tokens")
        self.check_ids("The prompt", list(tokens))
        return text, list(map(int, tokens))

    def _too_long(self, size: str) -> RequestError:
        return RequestError(
            f"The prompt of {size} is too long: it and the answer must fit the maximum context "
            f"length of {self.max_model_len:,} tokens; shorten it, set truncate_prompt_tokens or "
            "raise max_model_len."
        )

    def _prediction_tokens(self, prediction: str | None) -> list[int]:
        if not prediction:
            return []
        text = prediction[: self.max_model_len * _PREDICTION_CHARACTERS]
        tokens = self.tokenizer.encode(text.encode(errors="replace").decode(), False)
        return [token for token in tokens if token < self.vocab_size]
