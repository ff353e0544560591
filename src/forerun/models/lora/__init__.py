"""Fits LoRA adapters to a model from outside, by the names of its matrices."""
