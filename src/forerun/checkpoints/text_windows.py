"""Encodes a long text a window at a time, with the ids of encoding it whole.

The libraries need some hundred bytes for each character in hand. A window's first and last ids may
be wrong, since it lacks the text around them, so windows overlap in a seam, which is also encoded
alone:

    this window   ... a b c d e x      it ends as the seam does
    the seam          y b c d e x
    next window       y b c d e f ...  it starts as the seam does

The windows are joined in the ids that all three share, here b to e. For BPE that is exact even
inside a word: a sequence is a word's encoding if each pair of neighbours is the encoding of its
own text. A seam must also hold an anchor: text across which the rules for splitting words do not
look. A run of blanks has none, since how it is split depends on both of its ends.
"""

import re
from collections.abc import Callable, Iterator

from forerun.errors import RequestError

# Anchors, from the one that most text has to the one that holds for every tokenizer.
NON_BLANK = re.compile(r"\S")
# Patterns that split at a change of case look across capitals, caseless letters and slashes.
CASE_BREAK = re.compile(r"[a-z\d]|[^\w\s/\u0300-\u036f]|\S\s{1,64}\S")
WORD_GAP = re.compile(r"\S\s{1,64}\S")

# In characters.
WINDOW = 1 << 14
SEAM = 1 << 10
LONGEST_RUN = 1 << 17  # with no anchor
# Tokens of a repeated character line up only if the seam starts in step with them, so as many
# starts are tried as such a token may have characters.
_SEAM_STARTS = 256
_SEAMS_TRIED = 16


def encode_in_windows(
    text: str,
    start: int,
    encode: Callable[[int, int], list[int]],
    decode: Callable[[list[int]], str],
    anchor: re.Pattern[str],
) -> Iterator[tuple[list[int], bool]]:
    """The ids of text[start:] in chunks, and whether each is the last. `encode` takes a range."""
    end = _window_end(text, start + WINDOW, anchor)
    ids, given, failures = encode(start, end), 0, 0
    while end < len(text):
        seam_start, seam, wrong = _find_seam(encode, ids, end)
        following_end = _window_end(text, end + WINDOW, anchor)
        following = encode(seam_start, following_end) if seam else []
        shared = seam[wrong : _common_prefix(seam, following)]
        joint = len(ids) - len(seam) + wrong
        if joint > given and anchor.search(decode(shared)):
            yield ids[given:joint], False
            start, end, ids, given, failures = seam_start, following_end, following, wrong, 0
            continue
        failures += 1
        end = _window_end(text, end + SEAM, anchor)
        if failures == _SEAMS_TRIED or end - start > 2 * LONGEST_RUN:
            raise _no_anchor(start, anchor)
        ids = encode(start, end)
    yield ids[given:], True


def _window_end(text: str, earliest: int, anchor: re.Pattern[str]) -> int:
    """An end that leaves an anchor in the middle of the seam."""
    if found := anchor.search(text, earliest, earliest + LONGEST_RUN):
        return min(len(text), found.start() + SEAM // 2)
    if earliest + LONGEST_RUN < len(text):
        raise _no_anchor(earliest, anchor)
    return len(text)


def _no_anchor(position: int, anchor: re.Pattern[str]) -> RequestError:
    run = "run of blanks" if anchor is NON_BLANK else "word or run of blanks"
    return RequestError(
        f"The text has a {run} near character {position:,} that is too long to tokenize; the "
        f"limit is {LONGEST_RUN:,} characters."
    )


def _find_seam(
    encode: Callable[[int, int], list[int]], ids: list[int], end: int
) -> tuple[int, list[int], int]:
    """A seam's start, its ids, and how many of the first of them the window does not have."""
    for start in range(end - SEAM, end - SEAM - _SEAM_STARTS, -1):
        seam = encode(start, end)
        wrong = len(seam) - _common_prefix(seam[::-1], ids[: -len(seam) - 1 : -1])
        if wrong <= len(seam) // 4:
            return start, seam, wrong
    return end, [], 0


def _common_prefix(first: list[int], second: list[int]) -> int:
    differences = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
