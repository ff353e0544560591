"""KV blocks: who holds them, which are valid, and which can serve another prompt."""
