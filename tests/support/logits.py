"""Logits straight from the model, without the engine's sampling."""

import numpy as np


def our_logits(llm, tokens, prefill):
    """The first `prefill` tokens in one pass, and the rest one at a time."""
    runner, scratch = llm._engine.runner, llm._engine.scratch(len(tokens))
    spans = map(scratch.extend, [tokens[:prefill], *([token] for token in tokens[prefill:])])
    logits = [runner.logits(runner.forward([span]).hidden) for span in spans]
    return np.concatenate(list(map(runner.backend.to_numpy, logits)))
