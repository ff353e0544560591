"""Finds where a plain model can be cut, by following the data through its operations.

Attention and MLPs are blocks: some matrices feed a wide inner tensor, each column or head of
which is worked on alone, and one last matrix narrows it again. A rank can hold a range of that
tensor, and needs the other ranks only to sum what the last matrix gives.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from forerun.backends.graph import Step, Value, trace
from forerun.backends.ops import Ops, Tensor
from forerun.errors import OptionError
from forerun.models.model import Model


class Feed(NamedTuple):
    """Consecutive outputs of a matrix. A fused matrix has several such runs."""

    matrix: str
    start: int
    width: int


class Block(NamedTuple):
    feeds: list[Feed]
    last: str
    head_dim: int | None = None  # None for an MLP


@dataclass(frozen=True)
class ShardingPlan:
    """Matrices go by name. Any that is not mentioned is cut by outputs, which suits any model."""

    blocks: list[Block] = field(default_factory=list)
    # Routers and position tables, which are too small to be worth a message.
    whole: set[str] = field(default_factory=set)

    @property
    def cuts_heads(self) -> bool:
        return any(block.head_dim for block in self.blocks)


def plan_for(name: str, model: Model, ranks: int) -> ShardingPlan:
    """The model may be an outline."""

    def forward(ops: Ops) -> list[Tensor]:
        x = model.embed(ops)
        for layer in model.layers:
            x = layer(ops, x)
        return [model.logits(ops, model.finish(ops, x))]

    flow = _Flow(trace(forward, 0).steps, model.kv_shape.head_dim)
    plan = ShardingPlan()
    for step in flow.steps:
        if step.operation == "embed_positions":
            plan.whole.add(step.arguments[0].name)
        elif step.operation == "experts":
            _, scores, experts = step.arguments
            if router := flow.feed(scores):
                plan.whole.add(router.matrix)
            for gate, up, down in experts.members:
                feeds = [Feed(matrix.name, 0, matrix.outputs) for matrix in (gate, up)]
                plan.blocks.append(Block(feeds, down.name))
        elif step.operation == "linears" and (block := flow.block_before(step)):
            plan.blocks.append(block)

    heads = [
        [feed.width // block.head_dim for feed in block.feeds]
        for block in plan.blocks
        if block.head_dim
    ]
    if len(heads) != len(model.layers):
        raise OptionError(f"The attention of {name} cannot be split; run it on one rank.")
    for query_heads, kv_heads, _ in heads:
        _check_heads(name, query_heads, kv_heads, ranks)
    return plan


def _check_heads(name: str, query_heads: int, kv_heads: int, ranks: int) -> None:
    """Ranks that outnumber the KV heads repeat them."""
    fitting = [
        count
        for count in range(1, query_heads + 1)
        if query_heads % count == 0 and (kv_heads % count == 0 or count % kv_heads == 0)
    ]
    if ranks not in fitting:
        raise OptionError(
            f"{name} has {query_heads} attention heads and {kv_heads} KV heads, which cannot be "
            f"shared among {ranks} ranks; use one of {', '.join(map(str, fitting))}."
        )


class _Flow:
    def __init__(self, steps: list[Step], head_dim: int) -> None:
        self.steps = steps
        self._head_dim = head_dim
        self._makers = {value: step for step in steps for value in step.results}
        self._uses = Counter(a for step in steps for a in step.arguments if type(a) is Value)

    def block_before(self, step: Step) -> Block | None:
        """The block that ends in this linear step, if one does."""
        inner, layer, *others = step.arguments
        maker = self._makers[inner]
        if others or self._uses[inner] > 1 or maker.operation not in ("attend", "gate", "activate"):
            return None
        head_dim = self._head_dim if maker.operation == "attend" else None
        feeds = [self.feed(a, head_dim) for a in maker.arguments if type(a) is Value]
        return Block(list(filter(None, feeds)), layer.matrix.name, head_dim) if all(feeds) else None

    def feed(self, value: Value, head_dim: int | None = None) -> Feed | None:
        """The outputs that a value comes from, if nothing on the way mixes heads or reads them."""
        if self._uses[value] > 1:
            return None
        operation, (source, *rest), results = self._makers[value]
        place = results.index(value)
        if operation == "linears":
            matrix = rest[place].matrix
            return Feed(matrix.name, 0, matrix.outputs)
        if operation == "split" and self._makers[source].operation == "linears":
            whole = self.feed(source)
            return whole and Feed(whole.matrix, sum(rest[:place]), rest[place])
        is_by_head = operation == "rotate" or (
            operation == "norm" and len(rest[0].gain) == head_dim
        )
        return self.feed(source, head_dim) if head_dim and is_by_head else None
