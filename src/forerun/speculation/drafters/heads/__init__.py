"""Drafters that read the target's hidden states: Medusa, EAGLE and MLP heads."""
