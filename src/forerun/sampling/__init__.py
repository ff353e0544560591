"""What a request asks of sampling, and how that becomes a draw for each row."""
