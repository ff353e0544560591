"""A language model with KV of its own, which must read a sequence before it can draft for it."""

from itertools import takewhile

from forerun.backends.backend import Rows, Span
from forerun.models.runner import Runner
from forerun.speculation.context import Context
from forerun.speculation.costs import CostModel, Work
from forerun.speculation.draft import DraftTree
from forerun.speculation.drafter import Outcome, Round
from forerun.speculation.drafters.model import ModelDrafter
from forerun.speculation.excerpt import Excerpt
from forerun.speculation.pacing import Frontier
from forerun.speculation.recipe import Workshop
from forerun.speculation.stepping import CATCH_UP_ROWS, SHORT_BACKLOG
from forerun.speculation.tree import Node

# Under the planner, reading may take this share of the time that the answer is expected to.
_READING_SHARE = 0.08
_LEAST_TOKENS_READ = 128


class SmallModelDrafter(ModelDrafter):
    def __init__(self, runner: Runner, costs: CostModel, workshop: Workshop) -> None:
        super().__init__("model", runner, costs, workshop.runner.model.vocab_size)
        self._ledgers = workshop.new_ledger(), workshop.new_ledger()
        self._excerpts: dict[DraftTree, Excerpt] = {}  # in this step

    def survey(self, round: Round) -> None:
        self._excerpts = {tree: self._excerpt_for(round, tree) for tree in round.trees}

    def backlog(self, tree: DraftTree) -> int:
        return self._excerpts[tree].backlog(tree.start)

    def keys(self, tree: DraftTree) -> int:
        return tree.start - self._excerpts[tree].skipped

    def catch_up(self, round: Round, trees: list[DraftTree]) -> None:
        for tree in trees:
            excerpt = tree.context.notes_of(self.name)["excerpt"] = self._excerpts[tree]
            while True:
                unread = excerpt.unread(tree.start)[:CATCH_UP_ROWS]
                if unread.stop == tree.start and len(unread) <= SHORT_BACKLOG:
                    break
                started = round.clock()
                span = self._span_over(excerpt, unread.start, unread.stop)
                self._forward([span])
                excerpt.mark(unread.start, unread.stop)
                self.backend.wait()
                self.costs.record(Work.of([span]), round.clock() - started)

    def span(self, tree: DraftTree, nodes: list[Node]) -> Span:
        excerpt = self._excerpts[tree]
        if nodes[0] is tree.root:
            return self._span_over(excerpt, excerpt.unread(tree.start).start, tree.start + 1)
        return excerpt.cut(super().span(tree, nodes))

    def run(self, frontier: Frontier) -> tuple[Rows, Work]:
        result = super().run(frontier)
        for tree, nodes in frontier.items():
            if nodes[0] is tree.root:
                excerpt = self._excerpts[tree]
                excerpt.mark(excerpt.unread(tree.start).start, tree.start + 1)
        return result

    def learn(self, outcome: Outcome) -> None:
        """Keeps the drafter's KV for the accepted tokens that it has already read."""
        tree = outcome.tree
        if not (stored := self.expanded.get(tree)):
            return
        kept = outcome.verdict.path[: len(tree.context.tokens) - tree.start]
        read = takewhile(stored.__contains__, kept)
        rows = [stored.index(node) for node in read]
        tree.make_chain(self.runner.cache, rows)
        self._excerpts[tree].mark(tree.start, tree.start + len(rows))

    def _excerpt_for(self, round: Round, tree: DraftTree) -> Excerpt:
        """A fixed chain never depends on timing, so for that everything is read."""
        context = tree.context
        notes = context.notes_of(self.name)
        if not notes:
            notes["excerpt"] = Excerpt.without_gap(context, *self._ledgers)
        excerpt: Excerpt = notes["excerpt"]
        if tree.limits.fixed or excerpt.backlog(tree.start) <= _LEAST_TOKENS_READ:
            return excerpt
        affordable = self._affordable_tokens(round, context)
        if excerpt.backlog(tree.start) <= affordable:
            return excerpt
        return excerpt.shortened(tree.start, affordable)

    def _affordable_tokens(self, round: Round, context: Context) -> int:
        chunk_price = self.costs.seconds(Work(CATCH_UP_ROWS)) * round.prices.tokens_per_second
        if not chunk_price:  # nothing has been measured yet
            return CATCH_UP_ROWS
        allowance = _READING_SHARE * round.calibration.tokens_to_come(context)
        return max(_LEAST_TOKENS_READ, int(allowance / chunk_price * CATCH_UP_ROWS))

    def _span_over(self, excerpt: Excerpt, start: int, end: int) -> Span:
        context = excerpt.context
        return excerpt.cut(Span(context.tokens[start:end], start, context.block_table))
