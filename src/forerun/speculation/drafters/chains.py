"""Drafts whole chains on a device that runs behind the host, with one read for all their passes."""

from typing import TYPE_CHECKING, Generic

from forerun.backends.readout import DeviceQueue
from forerun.backends.sampling import Ranking
from forerun.core.cost_model import BatchShape
from forerun.speculation.drafter import DraftBatch
from forerun.speculation.planning.pacing import OwnExpansion
from forerun.speculation.tree import Node

if TYPE_CHECKING:
    from forerun.speculation.drafters.autoregressive import AutoregressiveDrafter

_LONGEST_PLANNED = 8


class ChainDrafting(Generic[OwnExpansion]):
    """Runs a drafter's passes back to back, each over the token that the one before will sample.

    Stand-in nodes hold those pending tokens, outside the tree. Once all passes are queued, their
    rankings are read and offered, and the tree's own nodes take the stand-ins' places.
    """

    def __init__(
        self, drafter: "AutoregressiveDrafter[OwnExpansion]", queue: DeviceQueue, branches: int
    ) -> None:
        self._drafter = drafter
        self._queue = queue
        self._branches = branches

    def draft(self, batch: DraftBatch, expansions: list[OwnExpansion]) -> None:
        """Expands a chain from each root that allows one. The others' `nodes` stay empty."""
        drafter, lengths = self._drafter, self._lengths(batch, expansions)
        if not lengths:
            return
        started, shapes = batch.clock(), []
        pending: dict[OwnExpansion, list[int]] = {each: [] for each in lengths}
        tips = {each: each.tree.root for each in lengths}
        while tips:
            for expansion, tip in tips.items():
                expansion.nodes.append(tip)
            logits, shape = drafter.run({each: [tip] for each, tip in tips.items()})
            shapes.append(shape)
            metadatas = [
                each.tree.sequence.sampler.metadata(tip.path) for each, tip in tips.items()
            ]
            tokens = self._queue.sample_later(logits, metadatas, self._branches)
            for (expansion, tip), token in zip(list(tips.items()), tokens, strict=True):
                pending[expansion].append(token)
                node = tips[expansion] = Node(token, tip, path=(*tip.path, token))
                if node.depth >= lengths[expansion] or not drafter.can_expand(expansion, node):
                    del tips[expansion]

        rankings = iter(self._queue.rankings([token for own in pending.values() for token in own]))
        for expansion, own in pending.items():
            self._offer(expansion, [next(rankings) for _ in own])
        # The passes cannot be timed apart, so they share the time as they were expected to.
        seconds, expected = batch.clock() - started, list(map(drafter.costs.seconds, shapes))
        for shape, own_seconds in zip(shapes, expected, strict=True):
            share = own_seconds / sum(expected) if all(expected) else 1 / len(shapes)
            drafter.costs.record(shape, seconds * share)

    def _offer(self, expansion: OwnExpansion, rankings: list[Ranking]) -> None:
        """Adds a chain's guesses to its tree, as far as the tree takes them."""
        tree, nodes = expansion.tree, expansion.nodes
        for depth, ranking in enumerate(rankings):
            offered = ranking[: 1 if tree.limits.fixed else None]
            children = [tree.add(self._drafter.name, nodes[depth], *guess) for guess in offered]
            first = children[0] if children else None
            if depth + 1 == len(nodes) or first is None or not tree.is_open(first):
                del nodes[depth + 1 :]
                return
            expansion.replace(depth + 1, first)

    def _lengths(
        self, batch: DraftBatch, expansions: list[OwnExpansion]
    ) -> dict[OwnExpansion, int]:
        """The passes of each chain, unless none has two. Grammars, penalties and rejection sampling
        need each token on the host before they can sample the next."""
        if batch.keeps_distributions:
            return {}
        lengths = {}
        free = [each for each in expansions if not _needs_its_path(each)]
        if not self._drafter.sees_its_drafts:  # its first pass may give a whole tree
            free = [each for each in free if each.tree.limits.fixed]
        paying = self._paying_length(batch, [each for each in free if not each.tree.limits.fixed])
        for each in free:
            limits = each.tree.limits
            lengths[each] = min(limits.depth, limits.rows, limits.depth if limits.fixed else paying)
        return lengths if max(lengths.values(), default=0) > 1 else {}

    def _paying_length(self, batch: DraftBatch, planned: list[OwnExpansion]) -> int:
        """How many passes pay at the drafter's usual rate. The pacer may then add more."""
        if not planned:
            return 1
        keys, prices = sum(each.keys for each in planned), batch.prices
        shape = BatchShape(len(planned), keys, keys, len(planned))
        price = self._drafter.costs.seconds(shape) * prices.tokens_per_second
        price += len(planned) * prices.least_row_price
        kinds = [each.tree.sequence.sampler.rules.greedy for each in planned]
        rates = [
            (kinds.count(kind), batch.calibration.first_choice_rate(self._drafter.name, kind))
            for kind in set(kinds)
        ]
        length = 1
        while length < _LONGEST_PLANNED and sum(n * r ** (length + 1) for n, r in rates) > price:
            length += 1
        return length


def _needs_its_path(expansion: OwnExpansion) -> bool:
    sampler = expansion.tree.sequence.sampler
    return bool(sampler.constraint or sampler.rules.penalizes or sampler.rules.bad_phrases)
