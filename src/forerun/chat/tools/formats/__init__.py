"""The ways in which models write tool calls: one file for each family, which is only data."""
