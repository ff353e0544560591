"""SentencePiece vocabularies, from tokenizer.model or GGUF, encoded by SentencePiece itself.

The tokenizers library only comes close. It ranks pairs where SentencePiece ranks the pieces that
they make, so it breaks ties otherwise, as in runs of spaces.
"""

import secrets
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import sentencepiece
import tokenizers
from sentencepiece import sentencepiece_model_pb2
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers

from forerun.checkpoints.markers import TextRange, TextRanges, any_of, is_marker
from forerun.checkpoints.text_windows import NON_BLANK, WORD_GAP

ModelProto: Any = vars(sentencepiece_model_pb2)["ModelProto"]  # generated at import
PieceType = ModelProto.SentencePiece


class SentencePieceEncoder:
    """Cuts a text at its added tokens, and gives the rest to SentencePiece."""

    def __init__(
        self,
        model: Any,
        ids: list[int],
        added: Mapping[int, AddedToken],
        inline: Collection[int],
        prefix_every_part: bool,
    ) -> None:
        """Builds the processor.

        `model` is a ModelProto, which is changed, and `ids` are our ids for its pieces.

        The `inline` tokens are user-defined pieces: the text around them is one sentence. After
        any other added token a new one starts, with the dummy prefix if `prefix_every_part`.
        """
        self.markers = {i: token.content for i, token in added.items() if is_marker(token)}
        is_bpe = model.trainer_spec.model_type == model.trainer_spec.BPE
        self.anchor = NON_BLANK if is_bpe else WORD_GAP
        self._ids, self._inline, self._prefix_every_part = ids, inline, prefix_every_part
        self._added = {
            token.content: (i, token)
            for i, token in added.items()
            if i in self.markers or i not in inline
        }
        self._any_added = any_of(self._added)
        # SentencePiece never makes a control piece from text, so markers come from us alone.
        for token, piece in zip(ids, model.pieces, strict=True):
            if token in self.markers and piece.type != PieceType.UNKNOWN:
                piece.type = PieceType.CONTROL
        # A user-defined piece that no text holds, which keeps a token's place in a sentence.
        self._stand_in = f"\ue000{secrets.token_hex(16)}"
        model.pieces.add(piece=self._stand_in, type=PieceType.USER_DEFINED)
        self._processor = sentencepiece.SentencePieceProcessor(
            model_proto=model.SerializeToString()
        )

    def encode(self, text: str, literal: TextRanges) -> list[int]:
        ids: list[int] = []
        parts: list[str] = []
        inline: list[int] = []
        at = 0
        for token, start, end in self._added_tokens(text, literal):
            parts.append(text[at:start])
            at = end
            if token in self._inline:
                inline.append(token)
            else:
                ids += [*self._sentence(parts, inline, is_first=not ids), token]
                parts, inline = [], []
        return ids + self._sentence([*parts, text[at:]], inline, is_first=not ids)

    def find_markers(self, text: str) -> list[TextRange]:
        found = self._added_tokens(text, TextRanges(), swallow=False)
        return [(start, end) for token, start, end in found if token in self.markers]

    def _added_tokens(
        self, text: str, literal: TextRanges, swallow: bool = True
    ) -> Iterator[tuple[int, int, int]]:
        """Each added token's id and range, with the blanks that it strips if `swallow`."""
        at = 0
        while match := self._any_added.search(text, at):
            token, added = self._added[match[0]]
            start, end = match.span()
            neighbours = text[start - 1 : start] + text[end : end + 1]
            if (token in self.markers and literal.overlaps(start, end)) or (
                added.single_word and any(map(str.isalnum, neighbours))
            ):
                at = start + 1
                continue
            while swallow and added.lstrip and text[start - 1 : start].isspace():
                start -= 1
            while swallow and added.rstrip and text[end : end + 1].isspace():
                end += 1
            yield token, start, end
            at = end

    def _sentence(self, parts: list[str], inline: list[int], is_first: bool) -> list[int]:
        """The ids of the parts, with an inline token between each two."""
        text, stand_in = self._stand_in.join(parts), len(self._ids)
        if is_first or self._prefix_every_part:
            pieces = self._processor.encode(text)
        else:
            pieces = self._processor.encode(self._stand_in + text)
            del pieces[: pieces.index(stand_in) + 1]
        tokens = iter(inline)
        return [next(tokens) if piece == stand_in else self._ids[piece] for piece in pieces]


def sentencepiece_core(
    model: tokenizers.models.Model, has_prefix: bool, prefix_every_part: bool
) -> tokenizers.Tokenizer:
    """The tokenizers library's nearest equivalent of a SentencePiece model.

    It decodes, and grammars are built on it.
    """
    core = tokenizers.Tokenizer(model)
    encoding: list[Any] = [normalizers.Replace(" ", "▁")]
    decoding = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if has_prefix:
        decoding.append(decoders.Strip(" ", 1, 0))
        if prefix_every_part:
            encoding.insert(0, normalizers.Prepend("▁"))
        else:
            core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    core.normalizer = normalizers.Sequence(encoding)
    core.decoder = decoders.Sequence(decoding)
    return core


def _keep_whole(core: tokenizers.Tokenizer, pieces: list[str]) -> None:
    """Makes the user-defined pieces match first, and merge with nothing."""
    split = pre_tokenizers.Split(tokenizers.Regex(any_of(pieces).pattern), "isolated")
    before = [] if core.pre_tokenizer is None else [core.pre_tokenizer]
    core.pre_tokenizer = pre_tokenizers.Sequence([*before, split])
    if isinstance(core.model, tokenizers.models.BPE):
        core.model.ignore_merges = True


def read_sentencepiece(
    data: bytes, converted: tokenizers.Tokenizer, config: Mapping[str, Any]
) -> tuple[tokenizers.Tokenizer, SentencePieceEncoder]:
    """Reads a tokenizer.model, with the ids and added tokens that transformers has `converted`."""
    model = ModelProto.FromString(data)
    if config.get("add_prefix_space") is False:
        model.normalizer_spec.add_dummy_prefix = False
    # The pieces of a prompt are encoded one by one in training, unless `legacy` is turned off.
    prefix_every_part = config.get("legacy") is not False
    core = sentencepiece_core(
        converted.model, model.normalizer_spec.add_dummy_prefix, prefix_every_part
    )
    vocabulary = converted.get_vocab()
    ids = [vocabulary.get(piece.piece, at) for at, piece in enumerate(model.pieces)]
    types = {token: piece.type for token, piece in zip(ids, model.pieces, strict=True)}
    user_defined = {token for token, kind in types.items() if kind == PieceType.USER_DEFINED}

    if user_defined:
        _keep_whole(
            core, [piece.piece for piece in model.pieces if piece.type == PieceType.USER_DEFINED]
        )

    added = converted.get_added_tokens_decoder()
    for token in types.keys() - added.keys():
        if types[token] in (PieceType.CONTROL, PieceType.USER_DEFINED):
            piece = AddedToken(core.id_to_token(token), special=token not in user_defined)
            if is_marker(piece):
                added[token] = piece
    flags = ("single_word", "lstrip", "rstrip", "special")
    core.add_tokens(
        [
            AddedToken(token.content, normalized=False, **{f: getattr(token, f) for f in flags})
            for _, token in sorted(added.items())
        ]
    )
    listed = set(map(int, config.get("added_tokens_decoder") or ()))
    inline = {
        token
        for token in user_defined
        if token not in listed or token not in added or not added[token].special
    }
    return core, SentencePieceEncoder(model, ids, added, inline, prefix_every_part)
