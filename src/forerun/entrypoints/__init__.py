"""Import paths that vLLM scripts use."""
