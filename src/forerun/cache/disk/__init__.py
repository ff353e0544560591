"""The prefix cache on disk, which outlasts evictions and the process."""
