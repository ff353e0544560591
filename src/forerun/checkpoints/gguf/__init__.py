"""GGUF files, presented under the names that transformers gives to settings and tensors."""
