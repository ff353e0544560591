"""Batch jobs: a file of requests in, a file of answers out, with no finished row ever lost."""
