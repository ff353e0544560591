"""The conversation layer: a neutral request in, ordered events out. `ChatModel` is its door."""
