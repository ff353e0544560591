"""Where launch scripts look for the server and for batch jobs."""
