"""Text to token ids and back."""

import hashlib
import json
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import tokenizers

from forerun.checkpoints.chat_template import ChatTemplate
from forerun.checkpoints.repository import Repository
from forerun.checkpoints.stored import damaged_tokenizer
from forerun.checkpoints.tokenizer_files import open_with_transformers, read_tokenizer_files
from forerun.errors import RequestError, refusing


class Tokenizer:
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
        self.chat_template = ChatTemplate(self._files.chat_template, named)

    def _mark_special(self, tokens: list[str]) -> None:
        added = {token.content for token in self._core.get_added_tokens_decoder().values()}
        self._core.add_special_tokens([token for token in tokens if token not in added])

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        return dict(self._core.get_vocab())

    @cached_property
    def longest_token(self) -> int:
        """In characters; no token stands for more."""
        return max(map(len, self.vocabulary))

    @cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers whose ids mean the same."""
        return hashlib.sha256(json.dumps(sorted(self.vocabulary.items())).encode()).hexdigest()

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self.encode_all([text], add_special_tokens)[0]

    def encode_all(self, texts: Sequence[str], add_special_tokens: bool) -> list[list[int]]:
        """Other threads run meanwhile: only the library's batch call releases the GIL."""
        for text in texts:
            try:
                text.encode()
            except UnicodeEncodeError as error:
                raise RequestError(
                    f"The text has a lone surrogate at character {error.start}; send valid Unicode."
                ) from None
        with refusing(self._damaged):
            encodings = self._core.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        return [encoding.ids for encoding in encodings]

    def decode(self, token_ids: Sequence[int]) -> str:
        """Ids that only pad the model's vocabulary decode to nothing."""
        with refusing(self._damaged):
            return str(self._core.decode(token_ids, skip_special_tokens=False))

    def token_text(self, token_id: int) -> str:
        """One token as it reads inside a text. Some decoders strip a text's leading space."""
        alone = self.decode([token_id])
        starts_word = (self._core.id_to_token(token_id) or "").startswith("▁")
        return " " + alone if starts_word and not alone.startswith(" ") else alone

    def as_json(self) -> str:
        """In the form of tokenizer.json."""
        return str(self._core.to_str())

    def as_transformers(self) -> Any:
        if self._files.folder:
            return open_with_transformers(self._files.folder)
        import transformers

        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=self._core,
            chat_template=self._files.chat_template,
            **self._files.named_tokens,
        )
