"""Looks at what a drafter proposes."""

import numpy as np


def engine_of(llm):
    return llm._engine


def drafter_of(llm):
    return engine_of(llm).drafters[-1]


def watch_logits(llm):
    """Fills the returned dict with the drafter's logits, by (the sequence so far, draft path)."""
    drafter, seen = drafter_of(llm), {}
    offer, run = drafter.offer, drafter.run

    def note(parents, logits):
        for (tree, parent), row in zip(parents, logits, strict=True):
            path = tuple(int(t.table[t.row, 0]) if hasattr(t, "table") else t for t in parent.path)
            seen[tuple(tree.sequence.tokens), path] = np.array(drafter.backend.to_numpy(row))

    def watched_offer(batch, parents, logits):
        note(parents, logits)
        offer(batch, parents, logits)

    def watched_run(frontier):  # a chain of pending tokens is offered without its logits
        logits, shape = run(frontier)
        note([(each.tree, node) for each, nodes in frontier.items() for node in nodes], logits)
        return logits, shape

    drafter.offer, drafter.run = watched_offer, watched_run
    return seen


def first_rate(completion):
    """The share of drafts whose first token was accepted."""
    histogram = completion.spec_decode_metrics.acceptance_histogram
    return 1 - histogram[0] / sum(histogram)
