"""The OpenAI protocol over HTTP, with vLLM's extensions."""
