"""Drafters that read the target's hidden states. Each serves any heads that work its way."""
