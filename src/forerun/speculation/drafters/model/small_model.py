"""A language model with KV of its own, which must read a sequence before it can draft for it."""

from itertools import takewhile

from forerun.backends.backend import Rows, Span
from forerun.core.cost_model import BatchShape, CostModel
from forerun.core.sequence import Sequence
from forerun.models.runner import Runner
from forerun.speculation.draft import DraftTree
from forerun.speculation.drafter import DraftBatch, VerifiedDraft
from forerun.speculation.drafter_spec import DrafterResources
from forerun.speculation.drafters.autoregressive import PREFILL_ROWS, SHORT_BACKLOG
from forerun.speculation.drafters.model.base import ModelDrafter
from forerun.speculation.drafters.model.truncated_context import TruncatedContext
from forerun.speculation.planning.pacing import Frontier
from forerun.speculation.tree import Node

# Under the planner, reading may take this share of the time that the answer is expected to.
_PREFILL_SHARE = 0.08
_MIN_PREFILL_TOKENS = 128


class SmallModelDrafter(ModelDrafter):
    def __init__(self, runner: Runner, costs: CostModel, resources: DrafterResources) -> None:
        super().__init__("model", runner, costs, resources.runner.model.vocab_size)
        self._valid_slots = resources.new_valid_slots(), resources.new_valid_slots()
        self._truncated: dict[DraftTree, TruncatedContext] = {}  # in this step

    def survey(self, batch: DraftBatch) -> None:
        self._truncated = {tree: self._truncated_for(batch, tree) for tree in batch.trees}

    def backlog(self, tree: DraftTree) -> int:
        return self._truncated[tree].backlog(tree.start)

    def keys(self, tree: DraftTree) -> int:
        return tree.start - self._truncated[tree].skipped

    def prefill(self, batch: DraftBatch, trees: list[DraftTree]) -> None:
        for tree in trees:
            truncated = tree.sequence.notes_of(self.name)["truncated"] = self._truncated[tree]
            while True:
                unread = truncated.unread(tree.start)[:PREFILL_ROWS]
                if unread.stop == tree.start and len(unread) <= SHORT_BACKLOG:
                    break
                started = batch.clock()
                span = self._span_over(truncated, unread.start, unread.stop)
                self._forward([span])
                truncated.mark(unread.start, unread.stop)
                self.backend.wait()
                self.costs.record(BatchShape.of([span]), batch.clock() - started)

    def span(self, tree: DraftTree, nodes: list[Node]) -> Span:
        truncated = self._truncated[tree]
        if nodes[0] is tree.root:
            return self._span_over(truncated, truncated.unread(tree.start).start, tree.start + 1)
        return truncated.cut(super().span(tree, nodes))

    def run(self, frontier: Frontier) -> tuple[Rows, BatchShape]:
        result = super().run(frontier)
        for tree, nodes in frontier.items():
            if nodes[0] is tree.root:
                truncated = self._truncated[tree]
                truncated.mark(truncated.unread(tree.start).start, tree.start + 1)
        return result

    def learn(self, verified: VerifiedDraft) -> None:
        """Keeps the drafter's KV for the accepted tokens that it has already read."""
        tree = verified.tree
        if not (stored := self.expanded.get(tree)):
            return
        kept = verified.accepted_path.path[: len(tree.sequence.tokens) - tree.start]
        read = takewhile(stored.__contains__, kept)
        rows = [stored.index(node) for node in read]
        tree.make_chain(self.runner.cache, rows)
        self._truncated[tree].mark(tree.start, tree.start + len(rows))

    def _truncated_for(self, batch: DraftBatch, tree: DraftTree) -> TruncatedContext:
        """A fixed chain never depends on timing, so for that everything is read."""
        sequence = tree.sequence
        notes = sequence.notes_of(self.name)
        if not notes:
            notes["truncated"] = TruncatedContext.without_gap(sequence, *self._valid_slots)
        truncated: TruncatedContext = notes["truncated"]
        if tree.limits.fixed or truncated.backlog(tree.start) <= _MIN_PREFILL_TOKENS:
            return truncated
        affordable = self._affordable_tokens(batch, sequence)
        if truncated.backlog(tree.start) <= affordable:
            return truncated
        return truncated.shortened(tree.start, affordable)

    def _affordable_tokens(self, batch: DraftBatch, sequence: Sequence) -> int:
        chunk_price = self.costs.seconds(BatchShape(PREFILL_ROWS)) * batch.prices.tokens_per_second
        if not chunk_price:  # nothing has been measured yet
            return PREFILL_ROWS
        allowance = _PREFILL_SHARE * batch.calibration.tokens_to_come(sequence)
        return max(_MIN_PREFILL_TOKENS, int(allowance / chunk_price * PREFILL_ROWS))

    def _span_over(self, truncated: TruncatedContext, start: int, end: int) -> Span:
        sequence = truncated.sequence
        return truncated.cut(Span(sequence.tokens[start:end], start, sequence.block_table))
