"""Guessing the next tokens, choosing how many guesses to check, and checking them."""
