"""Logits straight from the model, without the engine's sampling."""

import numpy as np

from forerun.backends.backend import Span


def our_logits(llm, tokens, prefill):
    """The first `prefill` tokens in one pass, and the rest one at a time."""
    runner, blocks = llm._engine.runner, range(64)
    spans = [Span(tokens[:prefill], 0, blocks)]
    spans += [Span([tokens[at]], at, blocks) for at in range(prefill, len(tokens))]
    logits = [runner.logits(runner.forward([span]).hidden) for span in spans]
    return np.concatenate(list(map(runner.backend.to_numpy, logits)))
