"""The conversation layer: a neutral request in, ordered events out, through `ChatModel`."""
