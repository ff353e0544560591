"""How replies show a token. One that holds only part of a character is shown as its bytes."""

from forerun.checkpoints.tokenizer import Tokenizer


class TokenLabels:
    """A token's label and bytes, for logprobs."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def bytes_of(self, token: int, text: str) -> bytes:
        """The token's bytes, given its `text` when it is decoded alone."""
        return self._tokenizer.token_bytes(token) if "\ufffd" in text else text.encode()

    def label(self, token: int, text: str, as_id: bool) -> str:
        if as_id:
            return f"token_id:{token}"
        data = self.bytes_of(token, text)
        if data == text.encode():
            return text
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
