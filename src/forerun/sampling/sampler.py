"""Builds the sampling metadata for a sequence's next token after any path of draft tokens.

The target and the drafters ask the same sampler, so they see the same penalties, bans and noise.
"""

from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from forerun.backends.sampling import LogitEdits, SamplingFilters, SamplingMetadata
from forerun.checkpoints.tokenizer import Tokenizer
from forerun.errors import RequestError
from forerun.sampling.constraint import Constraint, Grammar, Place
from forerun.sampling.params import SamplingParams
from forerun.sampling.thinking_budget import BudgetTracker, ThinkingBudget

# Below this, 1 / temperature is too large to compute with, and the answer is greedy anyway.
_LEAST_TEMPERATURE = 1e-5
_NO_IDS = np.zeros(0, np.int32)


class SamplingRules:
    """What the choices of one request share."""

    def __init__(
        self,
        params: SamplingParams,
        tokenizer: Tokenizer,
        vocab_size: int,
        eos_token_ids: Collection[int],
        grammar: Grammar | None = None,
        suppressed: Collection[int] = (),
    ) -> None:
        self.vocab_size = vocab_size
        self.suppressed = list(suppressed)  # never sampled
        self.params = params
        self.grammar = grammar
        self.greedy = params.temperature < _LEAST_TEMPERATURE
        top_k = params.top_k if 0 < params.top_k < vocab_size else 0
        temperature = 0.0 if self.greedy else params.temperature
        self.filters = SamplingFilters(temperature, top_k, params.top_p, params.min_p)

        stop_token_ids = set(params.stop_token_ids or ())
        self.eos_token_ids = set() if params.ignore_eos else set(eos_token_ids)
        self.ending_tokens = stop_token_ids | self.eos_token_ids
        self.held_back = sorted(stop_token_ids | set(eos_token_ids))  # until min_tokens
        self.bad_phrases = _spellings(params.bad_words or [], tokenizer)

        self.penalizes = bool(
            params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
        )
        bias = params.logit_bias or {}
        self.always_edits = bool(self.penalizes or bias or params.allowed_token_ids)
        self.fixed_edits = LogitEdits(
            allowed=_bitmask(params.allowed_token_ids or [], vocab_size),
            banned=_NO_IDS,
            bias_tokens=np.array(list(bias), np.int32),
            bias_values=np.array(list(bias.values()), np.float32),
            history=_NO_IDS,
            prompt_length=0,
            repetition_penalty=params.repetition_penalty,
            frequency_penalty=params.frequency_penalty,
            presence_penalty=params.presence_penalty,
        )


class Sampler:
    """One sequence's sampling state: its seed, its history and its place in a grammar.

    `tokens` is the sequence's own list: the prompt now, and the answer as it grows.
    """

    def __init__(
        self,
        rules: SamplingRules,
        tokens: list[int],
        seed: int,
        budget: ThinkingBudget | None = None,
    ) -> None:
        self.rules = rules
        self.seed = seed
        self.constraint = Constraint(rules.grammar, tokens) if rules.grammar else None
        self._budget = BudgetTracker(budget, tokens) if budget else None
        self._tokens = tokens
        self._prompt_length = len(tokens)
        self._history = _NO_IDS  # `tokens` as an array, when penalties need it

    def metadata(self, path: Sequence[int] = ()) -> SamplingMetadata:
        position = len(self._tokens) + len(path) - self._prompt_length
        edits = self._edits(path, position)
        if (forced := self._forced(path)) is not None:
            edits = self.rules.fixed_edits._replace(
                allowed=_bitmask([forced], self.rules.vocab_size)
            )
        elif self.constraint:
            edits = self._within_grammar(self.constraint.place(path), edits)
        return SamplingMetadata(edits, self.rules.filters, self.seed, position)

    def allows(self, path: Sequence[int], token: int) -> bool:
        """Whether the grammar and the thinking budget, if any, let the token follow the path."""
        if (forced := self._forced(path)) is not None:
            return token == forced
        return not self.constraint or self.constraint.place(path).allows(token)

    def dead_end(self, path: Sequence[int]) -> RequestError:
        """The error for a position at which no token can be sampled."""
        if self.constraint and (fault := self.constraint.place(path).fault):
            reason = fault.splitlines()[0][:300]
            return RequestError(f"The schema or grammar cannot be followed ({reason}); change it.")
        return RequestError(
            "No token can be sampled: allowed_token_ids, bad_words, min_tokens and any grammar "
            "rule out all of them, or the model's logits are not numbers."
        )

    def _forced(self, path: Sequence[int]) -> int | None:
        """The token that the thinking budget forces. It waits until any grammar allows that."""
        token = self._budget.forced(path) if self._budget else None
        if token is None or not self.constraint:
            return token
        return token if self.constraint.place(path).mask()[token // 32] >> token % 32 & 1 else None

    def _within_grammar(self, place: Place, edits: LogitEdits | None) -> LogitEdits:
        """The edits with the grammar's bitmask applied.

        A finished grammar ends the answer, whatever min_tokens and allowed_token_ids say.
        """
        mask = place.mask()
        if edits is None or place.is_end:
            return self.rules.fixed_edits._replace(allowed=mask)
        listed = edits.allowed
        return edits._replace(allowed=mask[: len(listed)] & listed if len(listed) else mask)

    def _edits(self, path: Sequence[int], position: int) -> LogitEdits | None:
        rules = self.rules
        banned = self._bad_endings(path, position) + rules.suppressed
        if self._budget and not self.constraint:  # a grammar allows only one reasoning
            banned += self._budget.banned(path)
        if position < rules.params.min_tokens:
            banned += rules.held_back
        if not banned and not rules.always_edits:
            return None
        edits = rules.fixed_edits._replace(banned=np.array(banned, np.int32))
        if not rules.penalizes:
            return edits
        if new_tokens := self._tokens[len(self._history) :]:
            self._history = np.concatenate([self._history, np.array(new_tokens, np.int32)])
        history = np.concatenate([self._history, np.array(path, np.int32)])
        return edits._replace(history=history, prompt_length=self._prompt_length)

    def _bad_endings(self, path: Sequence[int], position: int) -> list[int]:
        """The tokens that would complete a bad word in the answer."""
        banned = []
        for *beginning, last in self.rules.bad_phrases:
            length = len(beginning)
            if length > position:
                continue
            if not length or [*self._tokens[-length:], *path][-length:] == beginning:
                banned.append(last)
        return banned


def _spellings(words: list[str], tokenizer: Tokenizer) -> list[list[int]]:
    """Each bad word's token ids, both at the start of a text and after a space."""
    texts = [space + word.lstrip() for word in words for space in ("", " ")]
    return [ids for ids in tokenizer.encode_all(texts, False) if ids] if texts else []


def _bitmask(token_ids: list[int], vocab_size: int) -> NDArray[np.uint32]:
    bits = np.zeros(-(-vocab_size // 32) * 32 if token_ids else 0, np.bool_)
    bits[token_ids] = True
    return np.packbits(bits, bitorder="little").view(np.uint32)
