"""Compiles grammars for one model's tokens, and keeps the latest."""

import re
import threading
from collections import OrderedDict
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property

from llguidance import LLTokenizer

from forerun.checkpoints.tokenizer import Tokenizer
from forerun.errors import RequestError, refusing
from forerun.sampling.constraint import FEWEST_STATES, Grammar
from forerun.sampling.grammar_sandbox import check_in_isolation
from forerun.sampling.json_schema import keyword_in
from forerun.sampling.reasoning import REASONING_FORMATS, THINK_TAGS, ReasoningFormat
from forerun.sampling.speller import Speller
from forerun.sampling.structured import StructuredOutputsParams
from forerun.sampling.syntax.expressions import nested
from forerun.sampling.syntax.translate import as_lark

_MOST_KEPT = 128
_MOST_KEPT_STATES = _MOST_KEPT * FEWEST_STATES
_SCHEMA_FAULT = "failed to compile JSON schema: "
_NAMES = {"json": "schema", "json_object": "schema"}


class Grammars:
    """A cache of compiled grammars that is safe for several threads. Compiling holds no lock."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_ids = eos_ids
        self._kept: OrderedDict[tuple[str, str | None, str | None], Grammar] = OrderedDict()
        self._lock = threading.Lock()

    def prepare(self) -> None:
        """Indexes the vocabulary. That holds the GIL, so a server does it before it serves."""
        with suppress(RequestError):
            self._vocabulary_index()

    def compiled(self, form: StructuredOutputsParams) -> Grammar:
        key = form.lark(), form.reasoning, form.reasoning_format
        with self._lock:
            grammar = self._kept.get(key)
        if grammar is None or grammar.start.fault:
            grammar = self._compile(as_lark(key[0], self._tokenizer.vocabulary), form)
        with self._lock:
            self._kept[key] = grammar
            self._kept.move_to_end(key)
            while sum(kept.most_states for kept in self._kept.values()) > _MOST_KEPT_STATES:
                self._kept.popitem(last=False)
        return grammar

    @cached_property
    def speller(self) -> Speller:
        tokenizer, index = self._tokenizer, self._vocabulary_index()
        special = filter(index.is_special_token, tokenizer.added_ids)
        return Speller({tokenizer.piece(token): token for token in special})

    def thought(self, reasoning: str | None, format: ReasoningFormat) -> str:
        """Lark's expression for reasoning that is "optional" or "started"; none for None."""
        if not reasoning:
            return ""
        after = self.speller.spell(format.next_message) or r"/\n\n?/?"
        rest = f"{self.speller.text_until(format.closer)} {after}"
        opener = self.speller.spell(format.opener)
        return f"({opener} {rest})?" if reasoning == "optional" else rest

    def _compile(self, lark: str, form: StructuredOutputsParams) -> Grammar:
        format = REASONING_FORMATS.get(form.reasoning_format or "", THINK_TAGS)
        if form.reasoning or format.answer_header:
            header = self.speller.spell(format.answer_header)
            lark = f"start: {self.thought(form.reasoning, format)} {header} {nested(lark)}"
        check_in_isolation(lark)
        grammar = Grammar(lark, self._vocabulary_index())
        if fault := grammar.start.fault:
            raise _refusal(_NAMES.get(form.form, form.form), fault)
        return grammar

    def _vocabulary_index(self) -> LLTokenizer:
        with refusing(_unfit_tokenizer):
            return self._tokenizer.grammar_index(self._vocab_size, self._eos_ids)


def _unfit_tokenizer(reason: str) -> RequestError:
    return RequestError(f"This model's tokenizer cannot follow a grammar ({reason}).")


def _refusal(name: str, fault: str) -> RequestError:
    """The error for a compiler's fault, without its quotes of the grammar and its arrows."""
    lines = fault.splitlines()
    reason = " ".join([lines[0][:300], *(line for line in lines if line.startswith("error: "))])
    if _SCHEMA_FAULT in reason:
        name, reason = "schema", reason.partition(_SCHEMA_FAULT)[2]
        if keyword := keyword_in(reason):
            name = f"schema's keyword {keyword}"
    elif name != "grammar":
        reason = re.sub(r"^(at )?\d+\(\d+\): ", "", reason)
    return RequestError(f"The {name} is invalid or not supported: {reason[:400].rstrip('.')}.")
