"""Acceptance rules: from the target's logits for a tree to the tokens that come next."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.backends.backend import Backend, Rows
from forerun.config.engine import EngineConfig
from forerun.errors import RequestError
from forerun.speculation.draft import DraftTree
from forerun.speculation.tree import Node


class Verdict(NamedTuple):
    """tokens[i] follows path[i]. The path starts at the root; the last token is the target's."""

    path: list[Node]
    tokens: list[int]


def _verdict(last: Node, next_token: int) -> Verdict:
    path = [last]
    while parent := path[-1].parent:
        path.append(parent)
    return Verdict(path[::-1], [*last.path, next_token])


def _verified_children(node: Node) -> list[Node]:
    return [child for child in node.children.values() if child.row is not None]


class Exact:
    """Samples each row as plain decoding would, and follows the child that holds the sample."""

    description = "exact"
    needs_distributions = False

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def verify(self, tree: DraftTree, logits: Rows) -> Verdict:
        node = tree.root
        while True:
            token = self._sample(tree, node, logits)
            child = node.children.get(token)
            if child is None or child.row is None:
                return _verdict(node, token)
            node = child

    def _sample(self, tree: DraftTree, node: Node, logits: Rows) -> int:
        best = self._backend.sample(logits[node.row], tree.context.sampler.draw(node.path))
        if not best:
            raise RequestError(
                "No token can be sampled: allowed_token_ids, bad_words and min_tokens rule out "
                "all of them, or the model's logits are not numbers."
            )
        return best[0][0]

    def _probabilities(self, tree: DraftTree, node: Node, logits: Rows) -> NDArray[np.float32]:
        return self._backend.probabilities(logits[node.row], tree.context.sampler.draw(node.path))


class Rejection(Exact):
    """Accepts x with probability p(x) / q(x), or else draws from what p has beyond q.

    Only for fixed chains: pruning a sampled draft by its confidence would bias it.
    """

    description = "rejection sampling on fixed chains, exact elsewhere"
    needs_distributions = True

    def verify(self, tree: DraftTree, logits: Rows) -> Verdict:
        sampler = tree.context.sampler
        if sampler.rules.greedy or not tree.limits.fixed:
            return super().verify(tree, logits)
        random = np.random.default_rng([sampler.seed, tree.start])
        node = tree.root
        for child in tree.rows[1:]:
            target = self._probabilities(tree, node, logits).astype(np.float64)
            drafted = np.zeros_like(target)
            if child.drawn_from is None:
                drafted[child.token] = 1
            else:
                drafted[: len(child.drawn_from)] = child.drawn_from
            if random.random() * drafted[child.token] >= target[child.token]:
                beyond = np.maximum(target - drafted, 0)
                if not beyond.any():
                    break
                return _verdict(node, int(random.choice(len(beyond), p=beyond / beyond.sum())))
            node = child
        return _verdict(node, self._sample(tree, node, logits))


class Typical(Exact):
    """Also accepts any draft that the target finds likely enough. This changes the distribution."""

    description = "typical acceptance (lossy: sampled answers differ from plain decoding)"

    def __init__(self, backend: Backend, threshold: float, alpha: float) -> None:
        super().__init__(backend)
        self._threshold = threshold
        self._alpha = alpha

    def verify(self, tree: DraftTree, logits: Rows) -> Verdict:
        if tree.context.sampler.rules.greedy:
            return super().verify(tree, logits)
        return self._longest(tree, tree.root, logits)

    def _longest(self, tree: DraftTree, node: Node, logits: Rows) -> Verdict:
        sampled = self._sample(tree, node, logits)
        verdicts = [_verdict(node, sampled)]
        if children := _verified_children(node):
            target = self._probabilities(tree, node, logits)
            bar = typical_bar(target, self._threshold, self._alpha)
            for child in sorted(children, key=lambda child: -target[child.token]):
                if child.token == sampled or target[child.token] > bar:
                    verdicts.append(self._longest(tree, child, logits))
        return max(verdicts, key=lambda verdict: len(verdict.path))


def typical_bar(probabilities: NDArray[np.float32], threshold: float, alpha: float) -> float:
    """Typical acceptance takes any token that is more likely than this."""
    entropy = -float(np.sum(probabilities * np.log(probabilities + 1e-5)))
    return min(threshold, alpha * float(np.exp(-entropy)))


def acceptance_rule(config: EngineConfig, backend: Backend) -> Exact:
    method = config.spec_decoding_acceptance_method
    if method == "typical_acceptance_sampler":
        threshold = config.typical_acceptance_sampler_posterior_threshold
        return Typical(backend, threshold, config.typical_acceptance_sampler_posterior_alpha)
    return Rejection(backend) if method == "rejection_sampler" else Exact(backend)
