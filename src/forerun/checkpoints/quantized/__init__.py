"""GPTQ, AWQ and compressed-tensors checkpoints. Each reader unpacks codes and never rounds."""
