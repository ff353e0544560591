"""The CPU backend: records a model's Python once, and replays it in C++."""
