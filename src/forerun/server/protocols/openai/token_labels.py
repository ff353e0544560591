"""How replies show a token. One that holds only part of a character is shown as its bytes."""

from forerun.chat.chat_request import Json
from forerun.checkpoints.tokenizer import Tokenizer
from forerun.outputs import Logprob

# JSON has no infinity.
_LEAST_LOGPROB = -9999.0


def finite(logprob: Logprob) -> float:
    return max(_LEAST_LOGPROB, logprob.logprob)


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

    def entry(
        self, token: int, logprobs: dict[int, Logprob], top: int | None, as_id: bool = False
    ) -> Json:
        """One position's logprobs as chat and Responses give them, with the `top` likeliest."""
        ranked = sorted(logprobs.items(), key=lambda item: -item[1].logprob)
        likeliest = [self._described(*item, as_id) for item in ranked[:top]]
        return self._described(token, logprobs[token], as_id) | {"top_logprobs": likeliest}

    def _described(self, token: int, logprob: Logprob, as_id: bool) -> Json:
        return {
            "token": self.label(token, logprob.decoded_token, as_id),
            "logprob": finite(logprob),
            "bytes": list(self.bytes_of(token, logprob.decoded_token)),
        }
