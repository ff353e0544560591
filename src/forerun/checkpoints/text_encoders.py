"""Encoders, which turn a text of moderate length into ids with one library call or a few."""

import re
import secrets
from functools import cached_property
from typing import Protocol

import tokenizers
from tokenizers import AddedToken

from forerun.checkpoints.markers import (
    TextRange,
    TextRanges,
    any_of,
    cut_markers,
    is_marker,
    without_blanks,
)
from forerun.checkpoints.text_windows import CASE_BREAK, NON_BLANK, WORD_GAP


class TextEncoder(Protocol):
    """One way to encode a window of text."""

    markers: dict[int, str]
    anchor: re.Pattern[str]  # text at which two windows of a long text can be joined

    def encode(self, text: str, literal: TextRanges) -> list[int]:
        """The text's ids, without BOS or EOS. Text that overlaps `literal` makes no marker."""

    def find_markers(self, text: str) -> list[TextRange]:
        """The text that becomes a marker, as it stands or once it is normalized."""


class PipelineEncoder:
    """Encodes by the rules of a tokenizer.json. The library's batch calls release the GIL."""

    def __init__(self, core: tokenizers.Tokenizer) -> None:
        self._core = core
        self._added = core.get_added_tokens_decoder()
        self.markers = {i: token.content for i, token in self._added.items() if is_marker(token)}
        rules = b"" if core.pre_tokenizer is None else core.pre_tokenizer.__getstate__()
        # Unigram weighs a word whole, and a pattern that looks ahead may count digits from the end.
        if not isinstance(core.model, tokenizers.models.BPE) or b"(?=" in rules:
            self.anchor = WORD_GAP
        else:
            self.anchor = CASE_BREAK if b"p{Lu}" in rules else NON_BLANK
        self._secret = secrets.token_hex(16)

    def encode(self, text: str, literal: TextRanges) -> list[int]:
        found = self._matches(text) if literal else []
        kept = [(token, where) for token, where in found if not literal.overlaps(*where)]
        if len(kept) == len(found):
            return list(self._core.encode_batch_fast([text], add_special_tokens=False)[0].ids)

        # The markers that stay are renamed, for a tokenizer that knows them by no other name.
        parts: list[str] = []
        at = 0
        for token, (start, end) in kept:
            parts += text[at:start], self._alias(token).strip()
            at = end
        text = "".join([*parts, text[at:]])
        aliased, own_ids = self._aliased
        encoding = aliased.encode_batch([text], add_special_tokens=False)[0]
        ids = []
        for token, piece, (start, end) in zip(
            encoding.ids, encoding.tokens, encoding.offsets, strict=True
        ):
            if token in own_ids and piece != self._core.model.id_to_token(token):
                ids.append(own_ids[token])
            elif token in self.markers and self._spells_marker(text[start:end]):
                ids += self._spelt(piece)
            else:
                ids.append(token)
        return ids

    def find_markers(self, text: str) -> list[TextRange]:
        return [where for _, where in self._matches(text)]

    def _matches(self, text: str) -> list[tuple[int, TextRange]]:
        if not self._spells_marker(text):
            return []
        encoding = self._core.encode_batch([text], add_special_tokens=False)[0]
        return [
            (token, without_blanks(text, start, end))
            for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True)
            # The unknown token also stands for characters that the vocabulary lacks.
            if token in self.markers and self._spells_marker(text[start:end])
        ]

    def _spells_marker(self, text: str) -> bool:
        search = self._spellings.search
        return bool(search(text) or search(self._normalized(text)))

    @cached_property
    def _spellings(self) -> re.Pattern[str]:
        written = list(self.markers.values())
        spellings = (
            text.strip().strip("▁") for text in [*written, *map(self._normalized, written)]
        )
        return any_of(filter(None, spellings))

    def _normalized(self, text: str) -> str:
        normalizer = self._core.normalizer
        return text if normalizer is None else str(normalizer.normalize_str(text))

    def _alias(self, token: int) -> str:
        return self.markers[token].replace(self.markers[token].strip(), f"<{self._secret}{token}>")

    @cached_property
    def _aliased(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """The same tokenizer with its markers renamed, and our id for each of its added tokens."""
        aliased = tokenizers.Tokenizer(self._core.model)  # shared, not copied
        aliased.normalizer, aliased.pre_tokenizer = self._core.normalizer, self._core.pre_tokenizer
        names = {
            token: self._alias(token) if token in self.markers else added.content
            for token, added in self._added.items()
        }
        flags = ("single_word", "lstrip", "rstrip", "normalized")
        aliased.add_tokens(
            [
                AddedToken(names[token], **{flag: getattr(added, flag) for flag in flags})
                for token, added in self._added.items()
            ]
        )
        ids = {added.content: i for i, added in aliased.get_added_tokens_decoder().items()}
        return aliased, {ids[name]: token for token, name in names.items()}

    def _spelt(self, piece: str) -> list[int]:
        """Ordinary ids for markers that the model itself has as pieces."""
        parts = cut_markers(piece, self._spellings)
        return [token.id for part in parts for token in self._core.model.tokenize(part)]
