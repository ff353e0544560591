"""Looks at what a drafter proposes."""

import numpy as np


def engine_of(llm):
    return llm._engine


def drafter_of(llm):
    return engine_of(llm).drafters[-1]


def watch_logits(llm):
    """Fills the returned dict with the drafter's logits, by (the sequence so far, draft path)."""
    drafter, seen = drafter_of(llm), {}
    offer = drafter.offer

    def watched(batch, parents, logits):
        for (tree, parent), row in zip(parents, logits, strict=True):
            seen[tuple(tree.sequence.tokens), parent.path] = np.array(drafter.backend.to_numpy(row))
        offer(batch, parents, logits)

    drafter.offer = watched
    return seen


def first_rate(completion):
    """The share of drafts whose first token was accepted."""
    histogram = completion.spec_decode_metrics.acceptance_histogram
    return 1 - histogram[0] / sum(histogram)
