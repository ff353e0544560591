"""Keeps text that an application only passes on from becoming one of the model's markers.

Trusted are the template, its variables, the text of system and developer messages, and an answer
that is continued: the application writes those. Everything else in a request is not. In an
earlier answer, only the markers that an answer's text can really hold stay markers.

A template may trim, escape, split or join what it is given, so a text's place in the prompt
cannot be computed. It is observed: the characters that markers begin and end with are swapped for
stand-ins, one for one, and the conversation is rendered again. A marker that then has a stand-in
in it came, at least in part, from untrusted text.
"""

import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

from forerun.chat.chat_request import ChatRequest, Message, PastCall, Tool
from forerun.checkpoints.tokenizer import Tokenizer
from forerun.engine.input_processor import RenderedPrompt
from forerun.errors import RequestError

_TRUSTED_ROLES = ("system", "developer")
# Text seldom has more, so a prompt that fits is seldom tokenized twice.
_CHARACTERS_A_TOKEN = 8
# Rare ideographs. They are printable and have no case, so filters and repr() leave them alone.
_STAND_INS = range(0x20000, 0x2A6D0)
_ESCAPED_STAND_IN = re.compile(r"\\ud8[4-6][0-9a-f]\\ud[c-f][0-9a-f]{2}")


class MarkerGuard:
    """Finds a prompt's untrusted markers. `answer_markers` are trusted in earlier answers."""

    def __init__(self, tokenizer: Tokenizer, answer_markers: Collection[str]) -> None:
        self._tokenizer = tokenizer
        self._answer_markers = answer_markers
        self._edges = _edges_of(tokenizer.markers) | {"|"}

    def prompt(
        self, request: ChatRequest, render: Callable[[ChatRequest], str], limit: int | None
    ) -> RenderedPrompt:
        """Renders the prompt, and finds the markers in it that must be tokenized as text.

        A prompt that is far over `limit` tokens raises TooManyTokens before it is searched.
        """
        refusal = None
        try:
            plain = render(request)
        except RequestError as error:  # perhaps for a marker that it will not see when masked
            plain, refusal = repr(request), error
        if limit is not None and not refusal and len(plain) > _CHARACTERS_A_TOKEN * limit:
            self._tokenizer.encode(plain, False, limit=limit)
        markers = self._tokenizer.find_markers(plain)
        spellings = {plain[start:end] for start, end in markers}
        mask = _Mask(plain, self._edges | _edges_of(spellings), spellings)
        masked_request = self._masked(request, mask)
        if not (mask.is_used or refusal):
            return RenderedPrompt(plain)
        masked = mask.unescaped(render(masked_request))
        text = mask.undone(masked)
        found = markers if text == plain else self._tokenizer.find_markers(text)
        literal = [(start, end) for start, end in found if masked[start:end] != text[start:end]]
        if refusal and not literal:
            raise refusal
        # The two differ if the template looks for something in the text. It may, unless that is a
        # marker, or cutting it out makes one.
        if not literal and len(markers) <= len(found):
            return RenderedPrompt(plain)
        return RenderedPrompt(text, literal)

    def _masked(self, request: ChatRequest, mask: "_Mask") -> ChatRequest:
        continued = len(request.messages) - 1 if request.continue_final_message else None
        messages = [
            self._masked_message(message, mask, place == continued)
            for place, message in enumerate(request.messages)
        ]
        tools = [Tool(*mask.of([t.name, t.description, t.parameters])) for t in request.tools]
        return replace(
            request, messages=messages, tools=tools, documents=mask.of(request.documents)
        )

    def _masked_message(self, message: Message, mask: "_Mask", is_continued: bool) -> Message:
        texts = [message.reasoning, *message.parts]
        if message.role == "assistant":
            texts = texts if is_continued else [self._masked_answer(text, mask) for text in texts]
        elif message.role not in _TRUSTED_ROLES:
            texts = mask.of(texts)
        calls = [PastCall(*mask.of([c.name, c.arguments, c.id])) for c in message.calls]
        return Message(mask.of(message.role), texts[1:], texts[0], calls, mask.of(message.extras))

    def _masked_answer(self, text: str, mask: "_Mask") -> str:
        pieces, at = [], 0
        for start, end in self._tokenizer.find_markers(text):
            if text[start:end] not in self._answer_markers:
                pieces += [text[at:start], mask.of(text[start:end])]
                at = end
        return "".join([*pieces, text[at:]])


class _Mask:
    """A swap of characters for stand-ins that the rendered text does not hold."""

    def __init__(self, rendered: str, edges: set[str], markers: set[str]) -> None:
        self.is_used = False
        # A marker with no edge, such as a bare word, has its first character swapped.
        words = sorted(marker for marker in markers if not _edges_of([marker]))
        originals = sorted(edges | {word[0] for word in words})
        taken = set(rendered) | set(_ESCAPED_STAND_IN.findall(rendered))
        free = (c for c in map(chr, _STAND_INS) if c not in taken and _escaped(c) not in taken)
        self._stand_ins = dict(zip(originals, free, strict=False))
        if len(self._stand_ins) < len(originals):
            raise RequestError("The conversation holds every rare ideograph; remove some of them.")
        self._swaps = {text: self._stand_ins[text[0]] + text[1:] for text in [*words, *edges]}

    def of(self, value: Any) -> Any:
        """The JSON value with all its texts masked, keys too."""
        if isinstance(value, Mapping):
            return {self.of(key): self.of(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.of(item) for item in value]
        if isinstance(value, str):
            for original, swapped in self._swaps.items():
                if original in value:
                    value, self.is_used = value.replace(original, swapped), True
        return value

    def unescaped(self, text: str) -> str:
        """Undoes the JSON escapes of stand-ins.

        Where a template wrote JSON in ASCII, a stand-in is escaped only if its original is.
        """
        for original, stand_in in self._stand_ins.items():
            spelling = stand_in if original.isascii() else _escaped(original)
            text = text.replace(_escaped(stand_in), spelling)
        return text

    def undone(self, text: str) -> str:
        for original, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, original)
        return text


def _edges_of(markers: Iterable[str]) -> set[str]:
    """The punctuation at the markers' ends, but for what JSON escapes."""
    ends = {end for marker in markers for end in (marker[0], marker[-1])}
    return {c for c in ends if c.isprintable() and not c.isalnum() and c not in " \"'\\/_"}


def _escaped(character: str) -> str:
    return json.dumps(character)[1:-1]
