"""OpenAI's Responses, which Codex CLI speaks."""
