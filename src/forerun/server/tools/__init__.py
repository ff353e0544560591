"""Tool calls and reasoning: how they are shown to a model, enforced, and read from its answer."""
