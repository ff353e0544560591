"""A language model as the drafter: a small one with its own KV, or a cheaper form of the target
that reads the target's."""

from collections.abc import Sequence
from itertools import accumulate, takewhile

from forerun.backends.backend import Rows, Span, index_of
from forerun.models.runner import Runner
from forerun.speculation.costs import CostModel, Work
from forerun.speculation.draft import DraftTree, span_of
from forerun.speculation.drafter import Outcome, Round
from forerun.speculation.ledger import Ledger
from forerun.speculation.pacing import Frontier
from forerun.speculation.stepping import SteppingDrafter
from forerun.speculation.tree import Node

_CATCH_UP_ROWS = 256
# A backlog up to this long rides along with the root's pass.
_SHORT_BACKLOG = 16


class ModelDrafter(SteppingDrafter):
    advice = "It seldom agrees with the model; use a smaller model of the same family and tuning"

    def __init__(
        self, name: str, runner: Runner, costs: CostModel, vocab_size: int, ledger: Ledger | None
    ) -> None:
        """Without a ledger the runner's cache is the target's. The drafter's rows then go where
        the target's pass will overwrite them, and there is never anything to catch up on."""
        super().__init__(name, runner.backend, costs)
        self._runner = runner
        self._vocab_size = vocab_size
        self._ledger = ledger

    def takes(self, tree: DraftTree) -> bool:
        return super().takes(tree) and self.can_expand(tree, tree.root)

    def can_expand(self, tree: DraftTree, node: Node) -> bool:
        return tree.start + node.depth < self._runner.model.max_length

    def backlog(self, tree: DraftTree) -> int:
        if self._ledger is None:
            return 0
        return max(0, tree.start - self._ledger.valid_length(tree.context.block_table))

    def catch_up(self, round: Round, trees: list[DraftTree]) -> None:
        for tree in trees:
            while (backlog := self.backlog(tree)) > _SHORT_BACKLOG:
                started = round.clock()
                span = self._read(tree, tree.start - backlog, min(backlog, _CATCH_UP_ROWS))
                self._runner.forward([span])
                self._mark(span)
                self.backend.wait()
                self.costs.record(Work.of([span]), round.clock() - started)

    def run(self, frontier: Frontier) -> tuple[Rows, Work]:
        spans = []
        committed = []  # spans of real tokens, whose KV stays valid
        for tree, nodes in frontier.items():
            if nodes[0] is tree.root:
                backlog = self.backlog(tree)
                committed.append(self._read(tree, tree.start - backlog, backlog + 1))
                spans.append(committed[-1])
            else:
                span = span_of(tree, self.expanded[tree], nodes)
                spans.append(span._replace(tokens=self._known(span.tokens)))
        hidden = self._runner.forward(spans).hidden
        for span in committed:
            self._mark(span)
        ends = accumulate(len(span.tokens) for span in spans)
        rows = [
            row
            for end, nodes in zip(ends, frontier.values(), strict=True)
            for row in range(end - len(nodes), end)
        ]
        logits = self._runner.logits(hidden[index_of(rows)])
        # Ids that only pad the drafter's vocabulary must never be offered.
        return logits[:, : self._vocab_size], Work.of(spans)

    def learn(self, outcome: Outcome) -> None:
        """Keeps the drafter's KV for the accepted tokens that it has already read."""
        tree = outcome.tree
        stored = self.expanded.get(tree)
        if self._ledger is None or not stored:
            return
        kept = outcome.verdict.path[: len(tree.context.tokens) - tree.start]
        read = takewhile(stored.__contains__, kept)
        sources = [tree.start + stored.index(node) for node in read]
        self._runner.cache.gather(tree.context.block_table, sources, tree.start)
        self._ledger.mark(tree.context.block_table, tree.start, tree.start + len(sources))

    def _read(self, tree: DraftTree, start: int, count: int) -> Span:
        tokens = self._known(tree.context.tokens[start : start + count])
        return Span(tokens, start, tree.context.block_table)

    def _known(self, tokens: Sequence[int]) -> list[int]:
        """Ids that only pad the target's vocabulary have no embedding here."""
        size = self._runner.model.vocab_size
        return [token if token < size else 0 for token in tokens]

    def _mark(self, span: Span) -> None:
        if self._ledger:
            self._ledger.mark(span.block_table, span.start, span.start + len(span.tokens))
