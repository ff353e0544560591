"""Prompt lookup: text that has appeared before tends to go on as it did then."""

from dataclasses import dataclass
from itertools import cycle, islice

from forerun.checkpoints.tokenizer import Tokenizer
from forerun.core.sequence import DrafterState, Sequence
from forerun.speculation.draft import DraftTree
from forerun.speculation.drafter import BatchDrafter
from forerun.speculation.drafters.ngram.matching import Corpus, Match, Matcher, offer_matches
from forerun.speculation.drafters.ngram.rewrites import Rewriter

# After a pause, matching starts again this far from the end.
_LOOK_BACK = 48
_MOST_SHARED_TOKENS = 200_000


@dataclass
class _LookupState:
    own: Matcher  # in the sequence itself
    rewriter: Rewriter
    # The tokens of the sequence that each has seen. The others match in earlier answers, and in
    # other spellings of the sequence.
    matched: dict[Matcher, int]


class _SharedAnswers:
    """The answers of earlier requests, in one corpus for each namespace."""

    def __init__(self) -> None:
        self._corpora: dict[bytes, Corpus] = {}  # the least recently added to comes first
        self._size = 0  # in tokens, and one for each corpus

    def of(self, namespace: bytes) -> Corpus:
        if namespace not in self._corpora:
            self._corpora[namespace] = Corpus([])
            self._grow(1)
        return self._corpora[namespace]

    def add(self, namespace: bytes, answer: list[int]) -> None:
        corpus = self.of(namespace)
        self._corpora[namespace] = self._corpora.pop(namespace)
        corpus.tokens += answer
        self._grow(len(answer))

    def _grow(self, size: int) -> None:
        """Past the limit, keeps the newest half."""
        self._size += size
        if self._size <= _MOST_SHARED_TOKENS:
            return
        kept, self._size = {}, 0
        for namespace, corpus in reversed(self._corpora.items()):
            if (room := _MOST_SHARED_TOKENS // 2 - self._size) <= 0:
                break
            kept[namespace] = (
                corpus if len(corpus.tokens) <= room else Corpus(corpus.tokens[-room:])
            )
            self._size += len(kept[namespace].tokens) + 1
        self._corpora = dict(reversed(kept.items()))


class LookupDrafter(BatchDrafter[None]):
    """Offers what followed the longest earlier matches of the text's ending."""

    name = "lookup"
    advice = "The answers repeat little of their prompts; try a draft model or [self]"

    def __init__(
        self, shortest: int, longest: int | None, shares: bool, tokenizer: Tokenizer
    ) -> None:
        self._tokenizer = tokenizer
        self._shortest = shortest
        self._longest = longest or 1 << 30
        self._answers = _SharedAnswers() if shares else None
        self._state = DrafterState(self._new_state)

    def propose_for(self, tree: DraftTree) -> None:
        tokens, state = tree.sequence.tokens, self._state.of(tree.sequence)
        matchers = state.matched
        for spelling in state.rewriter.new_spellings(tokens):
            matchers[Matcher(Corpus(spelling))] = 0

        for matcher, matched in matchers.items():
            start = max(matched, len(tokens) - max(_LOOK_BACK, self._shortest))
            if start > matched:
                matcher.lengths = {}
            for place in range(start, len(tokens)):
                before = place if matcher is state.own else len(matcher.corpus.tokens)
                matcher.advance(tokens[place], before)
            matchers[matcher] = len(tokens)

        depth = tree.limits.depth
        matches = []
        for matcher in matchers:
            for length, place in matcher.longest(self._longest):
                following = matcher.corpus.tokens[place : place + depth]
                if matcher is state.own:
                    # A match that runs into the end of the text is a loop, and goes round again.
                    following = list(islice(cycle(following), depth))
                if length >= self._shortest:
                    matches.append(Match(length, following))
        offer_matches(tree, self.name, matches, doubt=2.5)

    def finish(self, sequence: Sequence) -> None:
        if self._answers:
            self._answers.add(sequence.namespace, sequence.tokens[sequence.prompt_length :])

    def _new_state(self, sequence: Sequence) -> _LookupState:
        matchers = [Matcher(Corpus(sequence.tokens))]
        if self._answers:
            matchers.append(Matcher(self._answers.of(sequence.namespace)))
        rewriter = Rewriter(self._tokenizer, sequence.prompt_length)
        return _LookupState(matchers[0], rewriter, dict.fromkeys(matchers, 0))
