"""What runs a model: the `Ops` that models are written against, and their implementations."""
