"""Encodes a long text a window at a time, with the ids of encoding it whole.

The libraries need some hundred bytes for each character in hand. A window's first and last ids may
be wrong, since it lacks the text around them, so windows overlap in a seam, which is also encoded
alone:

    this window   ... a b c d e x      it ends as the seam does
    the seam          y b c d e x
    next window       y b c d e f ...  it starts as the seam does

The windows are joined in the ids that all three share, here b to e. For BPE that is exact even
inside a word: a sequence is a word's encoding if each pair of neighbours is the encoding of its
own text. Where the three do not agree, the window grows.
"""

from collections.abc import Callable, Iterator

from forerun.errors import RequestError

# In characters.
WINDOW = 1 << 15
SEAM = 1 << 10
LONGEST_WINDOW = 1 << 18
# Tokens of a repeated character line up only if the seam starts in step with them, so as many
# starts are tried as such a token may have characters.
_SEAM_STARTS = 256
_FEWEST_SHARED = 4


def encode_in_windows(
    encode: Callable[[int, int], list[int]],
    start: int,
    stop: int,
    can_join: Callable[[list[int]], bool],
) -> Iterator[tuple[list[int], bool]]:
    """The ids of the characters from start to stop in chunks, and whether each is the last.

    `encode` takes a range of the text. `can_join` has the last word on the ids that are shared.
    """
    end = min(stop, start + WINDOW)
    ids, given = encode(start, end), 0
    while end < stop:
        seam_start, seam, wrong = _find_seam(encode, ids, end)
        following_end = min(stop, end + WINDOW)
        following = encode(seam_start, following_end) if seam else []
        shared = seam[wrong : _common_prefix(seam, following)]
        joint = len(ids) - len(seam) + wrong
        if len(shared) >= _FEWEST_SHARED and joint > given and can_join(shared):
            yield ids[given:joint], False
            start, end, ids, given = seam_start, following_end, following, wrong
        elif end - start < LONGEST_WINDOW:
            end = following_end
            ids = encode(start, end)
        else:
            raise RequestError(
                f"The text has a run of blanks, or one word, of about {LONGEST_WINDOW:,} "
                f"characters or more after character {start:,}, which is too long to tokenize; "
                "shorten it."
            )
    yield ids[given:], True


def _find_seam(
    encode: Callable[[int, int], list[int]], ids: list[int], end: int
) -> tuple[int, list[int], int]:
    """A seam's start, its ids, and how many of the first of them the window does not have."""
    for start in range(end - SEAM, end - SEAM - _SEAM_STARTS, -1):
        seam = encode(start, end)
        wrong = len(seam) - _common_prefix(seam[::-1], ids[: -len(seam) - 1 : -1])
        if wrong <= len(seam) // 2:
            return start, seam, wrong
    return end, [], 0


def _common_prefix(first: list[int], second: list[int]) -> int:
    differences = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
