"""Logits straight from the model, without the engine's sampling."""

import numpy as np

from forerun.backends.backend import Span


def our_logits(llm, tokens, prefill):
    """The first `prefill` tokens in one pass, and the rest one at a time."""
    runner, tables = llm._engine.runner, llm._engine.scratch_tables(len(tokens))
    spans = [Span(tokens[:prefill], 0, tables)]
    spans += [Span([tokens[at]], at, tables) for at in range(prefill, len(tokens))]
    logits = [runner.logits(runner.forward([span]).hidden) for span in spans]
    return np.concatenate(list(map(runner.backend.to_numpy, logits)))
