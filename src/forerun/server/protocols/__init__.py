"""One package for each HTTP protocol: a decoder of requests and an encoder of replies."""
