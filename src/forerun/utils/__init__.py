"""Small helpers that know nothing of models: logging, progress bars and files."""
