"""Turns a JSON Schema into a grammar whose every text is valid under it."""
