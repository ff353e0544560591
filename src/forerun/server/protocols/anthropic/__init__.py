"""Anthropic's Messages, which Claude Code speaks."""
