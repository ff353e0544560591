"""Where launch scripts look for the server."""
