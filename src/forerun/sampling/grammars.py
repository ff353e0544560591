"""Compiles grammars for one model's tokens, and keeps the latest."""

import re
import threading
from collections import OrderedDict
from collections.abc import Collection
from contextlib import suppress

from llguidance import LLTokenizer

from forerun.checkpoints.tokenizer import Tokenizer
from forerun.errors import RequestError, refusing
from forerun.sampling.constraint import FEWEST_STATES, Grammar
from forerun.sampling.grammar_sandbox import check_in_isolation
from forerun.sampling.json_schema import keyword_in
from forerun.sampling.structured import END_THINK, THINK, StructuredOutputsParams
from forerun.sampling.syntax.expressions import literal, nested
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
        self._kept: OrderedDict[tuple[str, str | None], Grammar] = OrderedDict()
        self._lock = threading.Lock()

    def prepare(self) -> None:
        """Indexes the vocabulary. That holds the GIL, so a server does it before it serves."""
        with suppress(RequestError):
            self._vocabulary_index()

    def compiled(self, form: StructuredOutputsParams) -> Grammar:
        key = form.lark(), form.reasoning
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

    def marker(self, text: str) -> str:
        """Lark's expression for a tag, which some vocabularies hold as a token that is not text."""
        token = self._special_token(text)
        return literal(text) if token is None else f"<[{token}]>"

    def text_until(self, tag: str) -> str:
        """Lark's expression for any text up to and including a tag."""
        if self._special_token(tag) is None:
            return nested(f"start: text\ntext[lazy]: /(?s:.*)/ {literal(tag)}")
        return f"/(?s:.+)/? {self.marker(tag)}"

    def _special_token(self, text: str) -> int | None:
        token = self._tokenizer.vocabulary.get(text)
        is_special = token is not None and self._vocabulary_index().is_special_token(token)
        return token if is_special else None

    def _compile(self, lark: str, form: StructuredOutputsParams) -> Grammar:
        if form.reasoning:
            thought = rf"{self.text_until(END_THINK)} /\n\n?/?"
            if form.reasoning == "optional":
                thought = f"({self.marker(THINK)} {thought})?"
            lark = f"start: {thought} {nested(lark)}"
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
