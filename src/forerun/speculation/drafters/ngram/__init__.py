"""Drafters that run no network: they copy or count tokens that have been seen."""
