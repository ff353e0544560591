"""Text to token ids and back."""

import hashlib
import json
import re
import threading
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import tokenizers
from llguidance import LLTokenizer

from forerun.checkpoints.chat_template import ChatTemplate
from forerun.checkpoints.markers import TextRange, TextRanges, any_of
from forerun.checkpoints.repository import Repository
from forerun.checkpoints.stored import damaged_tokenizer
from forerun.checkpoints.text_encoders import PipelineEncoder
from forerun.checkpoints.text_windows import SEAM, WINDOW, WORD_GAP, encode_in_windows
from forerun.checkpoints.tokenizer_files import open_with_transformers, read_tokenizer_files
from forerun.errors import RequestError, refusing

_DECODED_AT_ONCE = 1 << 12  # tokens, which take a millisecond or two


class TooManyTokens(RequestError):
    """A text has more tokens than its limit. `count` is a lower bound unless it is `exact`."""

    def __init__(self, count: int, limit: int, exact: bool) -> None:
        size = f"{count:,}" if exact else f"at least {count:,}"
        super().__init__(f"The text has {size} tokens, and the limit is {limit:,}; shorten it.")
        self.count, self.exact = count, exact


class Tokenizer:
    """A model's tokenizer and chat template. Safe for several threads."""

    def __init__(self, repository: Repository) -> None:
        self.name = repository.name
        self._files = read_tokenizer_files(repository)
        self._core = self._files.core
        self._core.no_truncation()
        self._core.no_padding()
        if isinstance(self._core.model, tokenizers.models.BPE):
            self._core.model.dropout = None  # left on from training, it would cut text at random
        # The library finds some faults of a file only when a text runs into them.
        self._damaged = partial(damaged_tokenizer, self.name)

        named = self._files.named_tokens
        self._mark_special([token for token in named.values() if token in self.vocabulary])
        if not self.vocabulary:
            raise self._damaged("it has no tokens")
        self.eos_token_id: int | None = self.vocabulary.get(named.get("eos_token", ""))
        added = self._core.get_added_tokens_decoder()
        self.added_ids = frozenset(added)
        self.special_ids = frozenset(index for index, token in added.items() if token.special)
        with refusing(self._damaged):
            opening, closing = _take_framing(self._core)
        self._framing = self._framed(opening, "bos_token"), self._framed(closing, "eos_token")
        self._encoder = self._files.encoder or PipelineEncoder(self._core)
        self.markers = frozenset(self._encoder.markers.values())
        self._indexes: dict[tuple[int, tuple[int, ...]], LLTokenizer] = {}
        self._index_lock = threading.Lock()
        self.chat_template = ChatTemplate(self._files.chat_templates, named)

    def _mark_special(self, tokens: list[str]) -> None:
        added = {token.content for token in self._core.get_added_tokens_decoder().values()}
        self._core.add_special_tokens([token for token in tokens if token not in added])

    def _framed(self, ids: list[int], role: str) -> list[int]:
        """The ids on one side of a text, once add_bos_token or add_eos_token is heeded."""
        token = self.vocabulary.get(self._files.named_tokens.get(role, ""))
        if token is None or role not in self._files.adds:
            return ids
        return (ids or [token]) if self._files.adds[role] else [i for i in ids if i != token]

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        return dict(self._core.get_vocab())

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the vocabulary, equal for tokenizers whose ids mean the same."""
        return hashlib.sha256(json.dumps(sorted(self.vocabulary.items())).encode()).hexdigest()

    def encode(
        self,
        text: str,
        add_special_tokens: bool = True,
        literal: Iterable[TextRange] = (),
        *,
        limit: int | None = None,
        last: int | None = None,
    ) -> list[int]:
        """A text's ids, in bounded memory. Other threads run meanwhile.

        A marker that overlaps one of the `literal` ranges is encoded as ordinary text. `last`
        keeps only so many ids, from the end. TooManyTokens is raised once the result is certain
        to be longer than `limit`.
        """
        ranges = TextRanges(literal)
        if last:
            ids = self._last_ids(text, add_special_tokens, ranges, last)
        else:
            ids = []
            for chunk in self._chunks(text, add_special_tokens, ranges):
                if limit is not None and len(ids) > limit:
                    raise TooManyTokens(len(ids) + len(chunk), limit, exact=False)
                ids += map(self._shared_ids.__getitem__, chunk)
        if limit is not None and len(ids) > limit:
            raise TooManyTokens(len(ids), limit, exact=True)
        return ids

    def encode_all(self, texts: Iterable[str], add_special_tokens: bool) -> list[list[int]]:
        return [self.encode(text, add_special_tokens) for text in texts]

    def encode_in_chunks(self, text: str) -> Iterator[list[int]]:
        """The ids of encode(text, False), some thousands at a time."""
        return self._chunks(text, False, TextRanges())

    def find_markers(self, text: str) -> list[TextRange]:
        """Where a text spells a marker, or something that the normalizer turns into one."""
        found = []
        for start in range(0, len(text), WINDOW):
            window = _valid(text, start, start + WINDOW + SEAM)
            spelt = [match.span() for match in self._any_marker.finditer(window)]
            with refusing(self._damaged):
                found += [
                    (start + a, start + b) for a, b in spelt + self._encoder.find_markers(window)
                ]
        return TextRanges(found).ranges

    def _chunks(
        self, text: str, add_special_tokens: bool, literal: TextRanges, start: int = 0
    ) -> Iterator[list[int]]:
        def encode(begin: int, end: int) -> list[int]:
            window = _valid(text, begin, end)
            with refusing(self._damaged):
                return self._encoder.encode(window, literal.within(begin, end))

        opening, closing = self._framing if add_special_tokens else ([], [])
        anchor = self._encoder.anchor
        for chunk, is_last in encode_in_windows(text, start, encode, self.decode, anchor):
            if chunk[: len(opening)] != opening:  # a prompt may bring its own BOS
                chunk = opening + chunk
            opening = []
            yield chunk + closing if is_last else chunk

    def _last_ids(
        self, text: str, add_special_tokens: bool, literal: TextRanges, count: int
    ) -> list[int]:
        """Encodes ever more of the text's end, until a gap between words precedes the ids."""
        length = WINDOW + 8 * count
        while True:
            start = max(0, len(text) - length)
            ids: deque[int] = deque(maxlen=count + SEAM)
            for chunk in self._chunks(text, add_special_tokens, literal, start):
                ids += chunk
            kept = list(ids)
            if start == 0 or WORD_GAP.search(self.decode(kept[SEAM // 2 : -count])):
                return kept[-count:]
            length *= 4

    @cached_property
    def _any_marker(self) -> re.Pattern[str]:
        return any_of(self.markers)

    @cached_property
    def _shared_ids(self) -> list[int]:
        """One object for each id, so that a list of ids takes 8 bytes a token and not 40."""
        return list(range(max(self.vocabulary.values()) + 1))

    def decode(self, token_ids: Sequence[int]) -> str:
        """The ids' text. Ids that only pad the model's vocabulary decode to nothing."""
        try:
            if len(token_ids) <= _DECODED_AT_ONCE:
                return str(self._core.decode(token_ids, skip_special_tokens=False))
            return "".join(self._decode_in_chunks(token_ids))
        except BaseException:  # entering `refusing` costs more than decoding a step's token
            with refusing(self._damaged):
                raise

    def _decode_in_chunks(self, ids: Sequence[int]) -> Iterator[str]:
        """Decodes a long list of ids piece by piece.

        Neighbouring chunks share a token of whole characters, since decoders treat a
        text's first token specially.
        """
        start, given = 0, 0
        for near in range(_DECODED_AT_ONCE, len(ids), _DECODED_AT_ONCE):
            for cut in range(near, min(near + 64, len(ids))):
                shared = self.decode(ids[cut : cut + 1])
                if shared and "\ufffd" not in shared and not self.piece(ids[cut]).startswith("<"):
                    yield self._decode_without_gil(ids[start : cut + 1])[given:]
                    start, given = cut, len(shared)
                    break
        yield self._decode_without_gil(ids[start:])[given:]

    def _decode_without_gil(self, ids: Sequence[int]) -> str:
        return str(self._core.decode_batch([ids], skip_special_tokens=False)[0])

    def piece(self, token_id: int) -> str:
        """One token as the vocabulary writes it."""
        return self._core.id_to_token(token_id) or ""

    def token_text(self, token_id: int) -> str:
        """One token as it reads inside a text. Some decoders strip a text's leading space."""
        alone = self.decode([token_id])
        piece = self.piece(token_id)
        spaces = len(piece) - len(piece.lstrip("▁"))
        return " " + alone if spaces and not alone.startswith(" " * spaces) else alone

    def token_bytes(self, token_id: int) -> bytes:
        """One token as it reads inside a text, even if it holds only part of a character."""
        text = self.token_text(token_id)
        if "\ufffd" not in text:
            return text.encode()
        index = next(iter(self._indexes.values()), None) or self.grammar_index()
        return index.decode_bytes([token_id])

    def grammar_index(self, vocab_size: int = 0, eos_ids: Collection[int] = ()) -> LLTokenizer:
        """llguidance's index of the vocabulary. Building it holds the GIL, so it is kept."""
        key = vocab_size, tuple(sorted(eos_ids))
        with self._index_lock:
            if key not in self._indexes:
                size = max(vocab_size, len(self._shared_ids))
                # Some configs also list an id that no token has, which the library would refuse.
                known = [token for token in key[1] if token < size and self.piece(token)]
                index = LLTokenizer(self.as_json(), size, known or None)
                self._indexes = self._indexes | {key: index}  # token_bytes takes no lock
            return self._indexes[key]

    def as_json(self) -> str:
        """The tokenizer in the form of tokenizer.json."""
        return str(self._core.to_str())

    def as_transformers(self) -> Any:
        import transformers

        if self._files.folder:
            opened = open_with_transformers(self._files.folder)
        else:
            opened = transformers.PreTrainedTokenizerFast(
                tokenizer_object=tokenizers.Tokenizer.from_str(self.as_json()),
                name_or_path=self.name,
                **self._files.named_tokens,
            )
        templates = self._files.chat_templates
        opened.chat_template = templates.get("default") if len(templates) < 2 else dict(templates)
        if self._files.adds or not self._files.folder:
            opened.backend_tokenizer.post_processor = self._post_processor()
        return opened

    def _post_processor(self) -> tokenizers.processors.TemplateProcessing:
        opening, closing = ([self.piece(token) for token in ids] for ids in self._framing)
        single = [*(["opening"] if opening else []), "$A", *(["closing"] if closing else [])]
        return tokenizers.processors.TemplateProcessing(
            single,
            [*single, *(part.replace("$A", "$B") + ":1" for part in single)],
            special_tokens=[
                {"id": "opening", "ids": self._framing[0], "tokens": opening},
                {"id": "closing", "ids": self._framing[1], "tokens": closing},
            ],
        )


def _take_framing(core: tokenizers.Tokenizer) -> tuple[list[int], list[int]]:
    """The ids before and after a text. Removes the post-processor, which moves offsets."""
    stand_in = tokenizers.Tokenizer(tokenizers.models.WordLevel({"text": 0}, "text"))
    stand_in.post_processor, core.post_processor = core.post_processor, None
    framed = stand_in.encode("text")
    at = framed.special_tokens_mask.index(0)
    return framed.ids[:at], framed.ids[at + 1 :]


def _valid(text: str, start: int, end: int) -> str:
    window = text[start:end]
    try:
        window.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"The text has a lone surrogate at character {start + error.start}; send valid Unicode."
        ) from None
    return window
