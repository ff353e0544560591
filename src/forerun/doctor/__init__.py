"""Measures what speculation can do for a model on this machine, and why a drafter fails."""
