"""One short file for each architecture, written against `Ops`, and what loads and runs them."""
