"""The grammar as a drafter: the text that it forces and, in JSON, the values between.

A value is usually copied from the prompt, but after a quote a word has other tokens than after a
space, so prompt lookup misses it. This drafter matches text instead, guesses where the value
ends, and goes on with the text that is forced after it and a guess at the next value. It extends
other drafters' guesses too.
"""

import heapq
import re
from collections import Counter
from collections.abc import Iterator
from itertools import count, islice

from forerun.core.sequence import DrafterState, Sequence
from forerun.sampling.constraint import Place
from forerun.speculation.draft import DraftTree
from forerun.speculation.drafter import BatchDrafter
from forerun.speculation.tree import Node

_Guesses = list[tuple[int, float]]  # tokens with confidences, best first

_MOST_EXPANSIONS = 40
_RECENT_TOKENS = 48  # enough to hold a key and its value
_MOST_SOURCES = 8
_SOURCE_BYTES = 24  # of what follows a match; only its first token is used
_PROSE_BYTES = 200  # after one value, in which the next is looked for

# The ways in which a value ends, the usual one first.
_CLOSERS = (b'",', b'"}', b'"]', b",", b"}", b"]")
_OPEN_VALUE = re.compile(rb'(?:"([^"]+)": ?)?(?:"([^"]*)|(?<=[ :\[])([-\d.]*))\Z')
_CLOSED_VALUE = re.compile(rb'(?:"([^"]+)"|([\d.]+)), ?\Z')
_NAME_OR_NUMBER = re.compile(rb"(?<=[a-z,;:] )[A-Z]\w*(?: [A-Z]\w*)*|(?<= )\d")
_END_OF_PHRASE = re.compile(rb'[,.;:!?]?(?:["\n)]|\Z)|[,.;:!?] | \(')

# Confidences. They need only tell the cases apart: the planner learns what each is worth.
_FORCED, _PARTLY_FORCED, _AFTER_ITS_KEY, _COPIED = 1.0, 0.93, 0.55, 0.88
_ENDS_AT_PUNCTUATION, _ENDS_AFTER_A_NAME, _ENDS_AT_A_SPACE = 0.8, 0.65, 0.3
_ENDS_WITHIN_A_NAME, _ENDS_WITHIN_A_WORD, _ENDS_UNSEEN = 0.1, 0.02, 0.4
_NEXT_IN_PROSE = (0.45, 0.2)  # the nearest, and the one after it


class GrammarDrafter(BatchDrafter[None]):
    """Offers the text that a request's grammar forces, and guesses at the values between."""

    name = "grammar"
    advice = "The grammar leaves most of the text to the model"

    def __init__(self) -> None:
        self._guesser = DrafterState(_Guesser)

    def takes(self, tree: DraftTree) -> bool:
        return super().takes(tree) and tree.sequence.sampler.constraint is not None

    def propose_for(self, tree: DraftTree) -> None:
        sequence = tree.sequence
        guesser = self._guesser.of(sequence)
        recent = sequence.tokens[
            max(sequence.prompt_length, len(sequence.tokens) - _RECENT_TOKENS) :
        ]

        order = count()
        queue = [(-node.path_prob, next(order), node) for node in (tree.root, *tree.candidates)]
        heapq.heapify(queue)
        expanded: set[Node] = set()
        while queue and len(expanded) < _MOST_EXPANSIONS:
            parent = heapq.heappop(queue)[2]
            if parent in expanded or not tree.is_open(parent):
                continue
            expanded.add(parent)
            for token, confidence in guesser.guesses(recent, parent.path):
                if node := tree.add(self.name, parent, token, confidence):
                    heapq.heappush(queue, (-node.path_prob, next(order), node))


class _Guesser:
    """Guesses one token at a time for one sequence."""

    def __init__(self, sequence: Sequence) -> None:
        assert sequence.sampler.constraint
        self._constraint = sequence.sampler.constraint
        self._index = self._constraint.index
        self._prompt = self._index.decode_bytes(sequence.tokens[: sequence.prompt_length])
        self._lowered = self._prompt.lower()

    def guesses(self, recent: list[int], path: tuple[int, ...]) -> _Guesses:
        place = self._constraint.place(path)
        if place.forced_tokens:
            return [(place.forced_tokens[0], _FORCED)]
        if place.forced_text:
            return [(self._first_token(place.forced_text), _PARTLY_FORCED)]
        written = self._index.decode_bytes([*recent, *path])
        found = _OPEN_VALUE.search(written)
        if place.is_end or not found:
            return []
        key, value = found[1], found[2] or found[3]
        if value:
            return self._within_value(place, value)
        if key and (sources := self._sources_after(key)):
            return self._vote(sources, _AFTER_ITS_KEY)
        return self._next_in_prose(place, written[: found.start()])

    def _within_value(self, place: Place, value: bytes) -> _Guesses:
        sources = list(islice(self._sources_of(value), _MOST_SOURCES))
        endings = [_chance_of_ending(value, source) for source in sources] or [_ENDS_UNSEEN]
        ending = sum(endings) / len(endings)
        guesses = self._vote(sources, _COPIED * (1 - ending))
        if (closer := self._closer(place)) is not None:
            guesses.append((closer, ending))
        return sorted(guesses, key=lambda guess: -guess[1])

    def _next_in_prose(self, place: Place, written: bytes) -> _Guesses:
        """Fields tend to follow the text, so a value may be the next name or number in it."""
        previous = _CLOSED_VALUE.search(written)
        if not previous:
            return []
        following = next(self._sources_of(previous[1] or previous[2], _PROSE_BYTES), b"")
        starts = [found.start() for found in _NAME_OR_NUMBER.finditer(following)]
        tokens = dict.fromkeys(self._first_token(following[start:]) for start in starts)
        return list(zip(filter(place.allows, tokens), _NEXT_IN_PROSE, strict=False))

    def _closer(self, place: Place) -> int | None:
        """The token that would end the value. Within a string a comma forces nothing."""
        for closer in _CLOSERS:
            tokens = self._index.tokenize_bytes(closer)
            if place.can_spell(tokens):
                after = place.after(tokens)
                if after.forced_text or after.is_end or closer.startswith(b'"'):
                    return self._first_token(closer + after.forced_text)
        return None

    def _sources_of(self, value: bytes, length: int = _SOURCE_BYTES) -> Iterator[bytes]:
        """What follows the value where it starts a word in the prompt, the latest first."""
        lowered, end = value.lower(), len(self._prompt)
        for _ in range(8 * _MOST_SOURCES):
            if (start := self._lowered.rfind(lowered, 0, end)) < 0:
                return
            end = start + len(value) - 1
            if not self._prompt[start - 1 : start].isalnum():
                yield self._prompt[end + 1 : end + 1 + length]

    def _sources_after(self, key: bytes) -> list[bytes]:
        """What the prompt says after `due_date: `, `"due date": "` or `due date is `."""
        sources = []
        for spelling in {key, key.replace(b"_", b" ")}:
            for source in self._sources_of(spelling):
                if found := re.match(rb'"?(?: ?[:=]| is) ?"?(\w.*)', source):
                    sources.append(found[1])
        return sources

    def _vote(self, sources: list[bytes], confidence: float) -> _Guesses:
        votes = Counter(self._first_token(source) for source in sources if source)
        return [(token, confidence * n / len(sources)) for token, n in votes.most_common(2)]

    def _first_token(self, text: bytes) -> int:
        return self._index.tokenize_bytes(text[: 2 * _SOURCE_BYTES])[0]


def _chance_of_ending(value: bytes, following: bytes) -> float:
    if _END_OF_PHRASE.match(following):
        return _ENDS_AT_PUNCTUATION
    if not following.startswith(b" "):
        return _ENDS_WITHIN_A_WORD
    if value.rpartition(b" ")[2].islower() and value.replace(b" ", b"").isalpha():
        return _ENDS_AT_A_SPACE
    return _ENDS_AFTER_A_NAME if following[1:2].islower() else _ENDS_WITHIN_A_NAME
