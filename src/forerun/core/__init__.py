"""The types that the engine and speculation share: a sequence, the target and a cost model."""
