"""Networks that draft from a model's hidden states, each written once against `Ops`."""
