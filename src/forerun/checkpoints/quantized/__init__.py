"""Checkpoints that a tool has quantized. Each reader unpacks codes and never rounds."""
