"""Triton kernels. In each, a row's sums have one order, whatever other rows share the pass."""
