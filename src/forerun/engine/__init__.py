"""The step loop and what it keeps: requests, KV blocks, text and statistics."""
