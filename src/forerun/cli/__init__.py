"""The `forerun` command: one file for each subcommand, which imports the engine only to run."""
