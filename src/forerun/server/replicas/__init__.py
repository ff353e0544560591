"""Several engines behind one address. Ray Serve routes to them, checks them and restarts them."""
