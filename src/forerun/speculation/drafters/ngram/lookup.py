"""Prompt lookup: text that has appeared before tends to go on as it did then."""

from itertools import cycle, islice

from forerun.core.sequence import Sequence
from forerun.speculation.draft import DraftTree
from forerun.speculation.drafter import BatchDrafter
from forerun.speculation.drafters.ngram.matching import Corpus, Match, Matcher, offer_matches

# After a pause, matching starts again this far from the end.
_LOOK_BACK = 48
_MOST_SHARED_TOKENS = 200_000


class LookupDrafter(BatchDrafter):
    name = "lookup"
    advice = "The answers repeat little of their prompts; try a draft model or [self]"

    def __init__(self, shortest: int, longest: int | None, shares: bool) -> None:
        self._shortest = shortest
        self._longest = longest or 1 << 30
        self._answers = Corpus([]) if shares else None  # of earlier requests

    def propose_for(self, tree: DraftTree) -> None:
        tokens = tree.sequence.tokens
        state = tree.sequence.notes_of(self.name)
        if not state:
            state.update(read=0, own=Matcher(Corpus(tokens)))
            state["shared"] = self._answers and Matcher(self._answers)
        own, shared = state["own"], state["shared"]

        start = max(state["read"], len(tokens) - max(_LOOK_BACK, self._shortest))
        for matcher in filter(None, (own, shared)):
            if start > state["read"]:
                matcher.lengths = {}
            for place in range(start, len(tokens)):
                before = place if matcher is own else len(matcher.corpus.tokens)
                matcher.advance(tokens[place], before)
        state["read"] = len(tokens)

        depth = tree.limits.depth
        matches = []
        for matcher in filter(None, (own, shared)):
            for length, place in matcher.longest(self._longest):
                following = matcher.corpus.tokens[place : place + depth]
                if matcher is own:
                    # A match that runs into the end of the text is a loop, and goes round again.
                    following = list(islice(cycle(following), depth))
                if length >= self._shortest:
                    matches.append(Match(length, following))
        offer_matches(tree, self.name, matches, doubt=2.5)

    def finish(self, sequence: Sequence) -> None:
        if self._answers is None:
            return
        kept = self._answers.tokens
        kept += sequence.tokens[sequence.prompt_length :]
        if len(kept) > _MOST_SHARED_TOKENS:
            self._answers = Corpus(kept[-_MOST_SHARED_TOKENS // 2 :])
