"""How replies show a token. One that holds only part of a character is shown as its bytes."""

import re
from functools import cached_property

from forerun.checkpoints.tokenizer import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a printable byte as itself, and the others from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(0x100) if byte not in printable]
    moved = {chr(0x100 + place): byte for place, byte in enumerate(others)}
    return {chr(byte): byte for byte in printable} | moved


_ALPHABET = _byte_level_alphabet()


class TokenLabels:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    @cached_property
    def pieces(self) -> dict[int, str]:
        """Each token as the vocabulary writes it."""
        return {token: piece for piece, token in self._tokenizer.vocabulary.items()}

    def bytes_of(self, token: int, text: str) -> bytes:
        """`text` is the token decoded alone."""
        if "\ufffd" in text:
            piece = self.pieces[token]
            if match := _BYTE_TOKEN.fullmatch(piece):
                return bytes.fromhex(match[1])
            if all(character in _ALPHABET for character in piece):
                return bytes(_ALPHABET[character] for character in piece)
        return text.encode()

    def label(self, token: int, text: str, as_id: bool) -> str:
        if as_id:
            return f"token_id:{token}"
        data = self.bytes_of(token, text)
        if data == text.encode():
            return text
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
