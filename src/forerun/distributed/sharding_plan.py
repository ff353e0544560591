"""Finds where a plain model can be cut, by following the data through its operations.

Attention and MLPs are blocks: some matrices feed a wide inner tensor, each column or head of
which is worked on alone, and one last matrix narrows it again. A rank can hold a range of that
tensor, and needs the other ranks only to sum what the last matrix gives.

Whatever is not surely such a block runs whole on every rank, as recurrent and latent layers do.
Its matrices are cut by outputs, and their products joined.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from forerun.backends.graph import Step, Value, trace
from forerun.backends.ops import Attention, Matrix, Ops, Tensor
from forerun.errors import OptionError
from forerun.models.cache_needs import cache_spec_of
from forerun.models.model import Model

# These take no matrix, so they are right wherever every rank has their whole inputs.
_WITHOUT_MATRICES = {
    *("activate", "add", "attend", "concatenate", "convolve", "gate", "norm", "recur"),
    *("rotate", "scale", "scale_by_position", "select", "split", "dots", "signed_sqrt"),
}
# `PagedKv.slot`. Layers that agree in it draw on one pool of pages.
Pool = tuple[int, int, bool]


class Feed(NamedTuple):
    """Consecutive outputs of a matrix. A fused matrix has several such runs."""

    matrix: str
    start: int
    width: int
    head_width: int = 0  # of attention's gates, which may be fewer than a head has dimensions


class Block(NamedTuple):
    """An attention or an MLP: column-parallel `feeds`, then a row-parallel `last` matrix."""

    feeds: list[Feed]  # of attention, the queries come first
    last: str
    head_dim: int | None = None  # None for an MLP


@dataclass(frozen=True)
class ShardingPlan:
    """How a model's matrices and KV heads are split among ranks.

    Matrices go by name. Any that is not mentioned is cut by outputs, which suits any model.
    """

    blocks: list[Block] = field(default_factory=list)
    # Routers and position tables, which are too small to be worth a message, and the matrices of
    # operations whose products cannot be joined afterwards.
    whole: set[str] = field(default_factory=set)
    # The pools that are cut by heads, and by `Attention.layer` the layers that use them.
    cut_pools: set[Pool] = field(default_factory=set)
    cut_layers: set[int] = field(default_factory=set)


def kv_heads_of_a_rank(kv_heads: int, ranks: int) -> int:
    return max(1, kv_heads // ranks)


def plan_for(name: str, model: Model, ranks: int) -> ShardingPlan:
    """Traces a model, which may be an outline, and plans its tensor parallelism."""

    def forward(ops: Ops) -> list[Tensor]:
        x = model.embed(ops)
        for layer in model.layers:
            x = layer(ops, x)
        return [model.logits(ops, model.finish(ops, x))]

    steps = trace(forward, 0).steps
    _check_operations(name, steps)
    pools = {own.layer: own.slot for own in cache_spec_of(model).kv}
    flow, plan = _Flow(steps, pools), ShardingPlan()
    for step in steps:
        if step.operation in ("embed_positions", "head_linears"):
            plan.whole.update(matrix.name for matrix in _matrices_of(step))
        elif step.operation == "experts":
            _plan_experts(step, flow, plan)
        elif step.operation == "linears" and (block := flow.mlp_before(step)):
            plan.blocks.append(block)
    _plan_attention(name, flow, ranks, plan)
    return plan


def _check_operations(name: str, steps: list[Step]) -> None:
    for step in steps:
        if step.operation not in _WITHOUT_MATRICES and not _matrices_of(step):
            raise OptionError(
                f"{name} uses the operation {step.operation}, which cannot be shared among ranks; "
                "run it on one rank."
            )
    if len({step.arguments[0].outputs for step in steps if step.operation == "embed"}) > 1:
        raise OptionError(
            f"{name} has token tables of different sizes, which cannot be shared among ranks; run "
            "it on one rank."
        )


def _plan_experts(step: Step, flow: "_Flow", plan: ShardingPlan) -> None:
    _, scores, experts = step.arguments
    if router := flow.feed(scores):
        plan.whole.add(router.matrix)
    blocks = [
        Block([Feed(one.name, 0, one.outputs) for one in (gate, up) if one], down.name)
        for gate, up, down in experts.members
    ]
    if all(map(flow.owns_its_matrices, blocks)):
        plan.blocks.extend(blocks)
    else:
        plan.whole.update(matrix.name for matrix in _matrices_of(step))


def _plan_attention(name: str, flow: "_Flow", ranks: int, plan: ShardingPlan) -> None:
    """Adds the attention blocks that can be cut by heads to the plan.

    A page has one shape, so a pool is cut only if all the layers that use it can be.
    """
    pools: dict[Pool, list[Step]] = {}
    for step in flow.steps:
        if step.operation == "attend":
            pools.setdefault(flow.pool_of(step.arguments[-1]), []).append(step)
    blocks = {pool: list(map(flow.attention_around, steps)) for pool, steps in pools.items()}
    cut = {pool for pool in pools if all(blocks[pool])}
    own = {
        (kv_heads_of_a_rank(pool[0], ranks), *pool[1:]) if pool in cut else pool for pool in pools
    }
    if len(own) < len(pools):  # a rank would merge two pools that the engine keeps apart
        return
    for pool in sorted(cut):
        kv_heads, head_dim, _ = pool
        for block in filter(None, blocks[pool]):
            _check_heads(name, block.feeds[0].width // head_dim, kv_heads, ranks)
            plan.blocks.append(block)
        plan.cut_pools.add(pool)
        plan.cut_layers.update(step.arguments[-1].layer for step in pools[pool])


def _check_heads(name: str, query_heads: int, kv_heads: int, ranks: int) -> None:
    """Refuses a count of ranks among which the heads cannot be divided.

    Ranks that outnumber the KV heads repeat them.
    """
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


def _matrices_of(step: Step) -> list[Matrix]:
    first, *rest = step.arguments
    if step.operation in ("embed", "embed_positions"):
        return [first]
    if step.operation in ("linears", "head_linears"):
        return [layer.matrix for layer in (rest if step.operation == "linears" else rest[0])]
    if step.operation == "experts":
        return [matrix for member in rest[1].members for matrix in member if matrix]
    return []


def _values_of(step: Step) -> Iterator[Value]:
    return (argument for argument in step.arguments if type(argument) is Value)


class _Flow:
    """Which step makes each value of a model's graph, and which steps read it."""

    def __init__(self, steps: list[Step], pools: dict[int, Pool]) -> None:
        self.steps = steps
        self._pools = pools
        self._makers = {value: step for step in steps for value in step.results}
        self._readers = {value: step for step in steps for value in _values_of(step)}
        self._uses = Counter(value for step in steps for value in _values_of(step))
        matrices = [matrix for step in steps for matrix in _matrices_of(step)]
        self._name_uses = Counter(matrix.name for matrix in matrices)
        self._matrices = {matrix.name: matrix for matrix in matrices}

    def pool_of(self, attention: Attention) -> Pool:
        return self._pools[attention.layer]

    def mlp_before(self, step: Step) -> Block | None:
        """The MLP that ends in this linear step, if one does."""
        inner, layer, *others = step.arguments
        maker = self._makers[inner]
        if others or self._uses[inner] > 1 or maker.operation not in ("gate", "activate"):
            return None
        block = self._block(list(_values_of(maker)), layer.matrix)
        is_even = block and all(feed.width == layer.matrix.inputs for feed in block.feeds)
        return block if is_even else None

    def attention_around(self, step: Step) -> Block | None:
        """The block around this attend step, whose result may pass through a gate."""
        inputs, head_dim = list(_values_of(step)), self.pool_of(step.arguments[-1])[1]
        reader, gates = self._only_reader(step), []
        if reader and reader.operation == "gate" and reader.arguments[1] == step.results[0]:
            gates = [reader.arguments[0]]
            reader = self._only_reader(reader)
        if not reader or reader.operation != "linears" or len(reader.results) > 1:
            return None
        last = reader.arguments[1].matrix
        block = self._block([*inputs, *gates], last, head_dim)
        if not block or not gates:
            return block
        *feeds, gate = block.feeds
        each, spare = divmod(gate.width, last.inputs // head_dim)
        return None if spare else block._replace(feeds=[*feeds, gate._replace(head_width=each)])

    def owns_its_matrices(self, block: Block) -> bool:
        """Whether nothing outside the block reads any part of them."""
        fed = Counter[str]()
        for feed in block.feeds:
            fed[feed.matrix] += feed.width
        return all(self._name_uses[name] == 1 for name in (*fed, block.last)) and all(
            width == self._matrices[name].outputs for name, width in fed.items()
        )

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
        is_by_head = (
            operation in ("scale", "scale_by_position")
            or (operation == "rotate" and rest[0].head_dim == head_dim)
            or (operation == "norm" and len(rest[0].gain) == head_dim)
        )
        return self.feed(source, head_dim) if head_dim and is_by_head else None

    def _block(
        self, inputs: list[Value], last: Matrix, head_dim: int | None = None
    ) -> Block | None:
        feeds = [self.feed(value, head_dim) for value in inputs]
        block = Block(list(filter(None, feeds)), last.name, head_dim)
        return block if all(feeds) and self.owns_its_matrices(block) else None

    def _only_reader(self, step: Step) -> Step | None:
        return self._readers[step.results[0]] if self._uses[step.results[0]] == 1 else None
