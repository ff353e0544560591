"""What every protocol shares: listening, keys, limits, responses and metrics."""
