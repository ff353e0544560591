"""What scripts written for vLLM import, beyond `LLM`, `AsyncLLM` and their options."""
