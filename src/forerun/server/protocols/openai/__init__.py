"""OpenAI's completions, chat and embeddings, with vLLM's extensions."""
