"""Runs models with PyTorch: on GPUs, across devices, and for training."""
