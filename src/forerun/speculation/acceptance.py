"""Acceptance rules: from the target's logits for a tree to the tokens that come next."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.backends.backend import Backend, Rows
from forerun.backends.readout import RowLogprobs, Wanted, read_out
from forerun.backends.sampling import Ranking, SamplingMetadata
from forerun.config.engine import EngineConfig
from forerun.speculation.draft import DraftTree
from forerun.speculation.tree import Node


class Samples:
    """What the target's pass gave at each verified node of a step's trees."""

    def __init__(
        self, backend: Backend, trees: Sequence[DraftTree], logits: Rows, wanted: Wanted
    ) -> None:
        self._places = places = [
            (tree.sequence.sampler, node) for tree in trees for node in tree.rows
        ]
        self._rows = {node: row for row, (_, node) in enumerate(places)}

        def metadata_of(row: int) -> SamplingMetadata:
            sampler, node = places[row]
            return sampler.metadata(node.path)

        self._readout = read_out(backend, logits, metadata_of, wanted)

    def __len__(self) -> int:
        return len(self._places)

    def wait(self) -> None:
        self._readout.wait()

    def pending(self) -> list[int]:
        """Each row's sample, as a token that a device can take before the host has read it."""
        return self._readout.pending()

    def probabilities(self, node: Node) -> NDArray[np.float32]:
        """The distribution from which the token after the node is sampled."""
        return self._readout.probabilities(self._rows[node])

    def __call__(self, node: Node) -> int:
        """The target's own choice after the node."""
        row = self._rows[node]
        if (token := self._readout.sample(row)) is None:
            raise self._places[row][0].dead_end(node.path)
        return token

    def best(self, node: Node, count: int) -> Ranking:
        """The model's likeliest tokens after the node, with their probabilities."""
        return self._readout.best(self._rows[node], count)

    def logprobs(self, node: Node, token: int, count: int) -> RowLogprobs:
        return self._readout.logprobs(self._rows[node], token, count)


class AcceptedPath(NamedTuple):
    """The draft nodes that the target accepted, and the tokens that they give.

    tokens[i] follows path[i]. The path starts at the root; the last token is the target's.
    """

    path: list[Node]
    tokens: list[int]


def _accepted_path(last: Node, next_token: int) -> AcceptedPath:
    path = [last]
    while parent := path[-1].parent:
        path.append(parent)
    return AcceptedPath(path[::-1], [*last.path, next_token])


def _verified_children(node: Node) -> list[Node]:
    return [child for child in node.children.values() if child.row is not None]


class Exact:
    """Samples each row as plain decoding would, and follows the child that holds the sample."""

    description = "exact"
    needs_distributions = False

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def sample(
        self, trees: Sequence[DraftTree], logits: Rows, wanted: Wanted | None = None
    ) -> Samples:
        """Samples the trees' rows, which `logits` holds one after another."""
        return Samples(self._backend, trees, logits, wanted or Wanted())

    def verify(self, tree: DraftTree, samples: Samples) -> AcceptedPath:
        """Finds the accepted path of one of the trees that were sampled."""
        node = tree.root
        while True:
            token = samples(node)
            child = node.children.get(token)
            if child is None or child.row is None:
                return _accepted_path(node, token)
            node = child


class Rejection(Exact):
    """Rejection sampling: accepts x with probability p(x) / q(x), or else samples max(p - q, 0).

    Only for fixed chains: pruning a sampled draft by its confidence would bias it.
    """

    description = "rejection sampling on fixed chains, exact elsewhere"
    needs_distributions = True

    def verify(self, tree: DraftTree, samples: Samples) -> AcceptedPath:
        sampler = tree.sequence.sampler
        if sampler.rules.greedy or not tree.limits.fixed:
            return super().verify(tree, samples)
        random = np.random.default_rng([sampler.seed, tree.start])
        node = tree.root
        for child in tree.rows[1:]:
            target = samples.probabilities(node).astype(np.float64)
            drafted = np.zeros_like(target)
            if child.drawn_from is None:
                drafted[child.token] = 1
            else:
                drafted[: len(child.drawn_from)] = child.drawn_from
            if random.random() * drafted[child.token] >= target[child.token]:
                beyond = np.maximum(target - drafted, 0)
                if not beyond.any():
                    break
                return _accepted_path(
                    node, int(random.choice(len(beyond), p=beyond / beyond.sum()))
                )
            node = child
        return _accepted_path(node, samples(node))


class Typical(Exact):
    """Typical acceptance: also accepts any draft that the target finds likely enough.

    This changes the distribution.
    """

    description = "typical acceptance (lossy: sampled answers differ from plain decoding)"

    def __init__(self, backend: Backend, threshold: float, alpha: float) -> None:
        super().__init__(backend)
        self._threshold = threshold
        self._alpha = alpha

    def verify(self, tree: DraftTree, samples: Samples) -> AcceptedPath:
        if tree.sequence.sampler.rules.greedy:
            return super().verify(tree, samples)
        return self._longest(tree, tree.root, samples)

    def _longest(self, tree: DraftTree, node: Node, samples: Samples) -> AcceptedPath:
        sampled = samples(node)
        accepted_paths = [_accepted_path(node, sampled)]
        if children := _verified_children(node):
            target = samples.probabilities(node)
            bar = typical_bar(target, self._threshold, self._alpha)
            for child in sorted(children, key=lambda child: -target[child.token]):
                if child.token == sampled or target[child.token] > bar:
                    accepted_paths.append(self._longest(tree, child, samples))
        return max(accepted_paths, key=lambda accepted_path: len(accepted_path.path))


def typical_bar(probabilities: NDArray[np.float32], threshold: float, alpha: float) -> float:
    """The probability above which typical acceptance takes a token."""
    entropy = -float(np.sum(probabilities * np.log(probabilities + 1e-5)))
    return min(threshold, alpha * float(np.exp(-entropy)))


def acceptance_rule(config: EngineConfig, backend: Backend) -> Exact:
    method = config.spec_decoding_acceptance_method
    if method == "typical_acceptance_sampler":
        threshold = config.typical_acceptance_sampler_posterior_threshold
        return Typical(backend, threshold, config.typical_acceptance_sampler_posterior_alpha)
    return Rejection(backend) if method == "rejection_sampler" else Exact(backend)
