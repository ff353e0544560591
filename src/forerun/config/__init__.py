"""The engine's options, validated once. vLLM's spellings map onto them here."""
