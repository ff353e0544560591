"""Tokens that a device samples and feeds to its next pass, before the host has seen them."""

from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor

from forerun.backends.backend import Span
from forerun.backends.torch.transfer import device_index


class PendingToken(int):
    """A stand-in for the token in table[row, 0]. As an int it is 0, which every check passes."""

    table: Tensor  # of floats
    row: int
    temperature: float

    @classmethod
    def at(cls, table: Tensor, row: int, temperature: float = 0.0) -> "PendingToken":
        token = cls()
        token.table, token.row, token.temperature = table, row, temperature
        return token


def pending_in(spans: Sequence[Span]) -> dict[int, PendingToken]:
    """The pending tokens, by their rows in the batch. They are always the last of a span."""
    found, end = {}, 0
    for span in spans:
        end += len(span.tokens)
        for back, token in enumerate(reversed(span.tokens), 1):
            if not isinstance(token, PendingToken):
                break
            found[end - back] = token
    return found


def fill_in(tokens: Tensor, pending: dict[int, PendingToken], limit: int) -> None:
    """Writes the pending tokens' values to their rows, and 0 for an id from `limit` on."""
    by_table: dict[int, list[int]] = defaultdict(list)
    for row, token in pending.items():
        by_table[id(token.table)].append(row)
    for rows in by_table.values():
        sources = device_index([pending[row].row for row in rows], tokens.device)
        ids = pending[rows[0]].table[sources, 0]
        tokens[device_index(rows, tokens.device)] = (ids * (ids < limit)).to(tokens.dtype)
