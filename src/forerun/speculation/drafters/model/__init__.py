"""Drafters that run a language model: a smaller one, or a cheaper form of the target."""
