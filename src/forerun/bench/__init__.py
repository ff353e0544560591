"""Benchmarks. Each returns a `Report`, which prints as a table and saves as JSON."""
