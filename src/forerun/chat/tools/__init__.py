"""Tool calls: how they are shown to a model, how it writes them, and how that is enforced."""
