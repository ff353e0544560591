"""Teaches Triton's interpreter the bfloat16 arithmetic that the products use."""

import ml_dtypes
import numpy as np


def add_bfloat16(monkeypatch):
    """The interpreter holds a bfloat16 as its bits, and would multiply those."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    cast, fma, dot = (
        getattr(InterpreterBuilder, n) for n in ("cast_impl", "create_fma", "create_dot")
    )

    def wide(x):
        if x.dtype.scalar != tl.bfloat16:
            return x
        return TensorHandle(x.data.view(ml_dtypes.bfloat16).astype(np.float32), tl.float32)

    def narrow(values):
        return TensorHandle(values.astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)

    def cast_impl(self, x, to):
        return narrow(x.data) if to.scalar == tl.bfloat16 else cast(self, wide(x), to)

    def create_fma(self, x, y, z):
        if z.dtype.scalar != tl.bfloat16:
            return fma(self, x, y, z)
        return narrow(wide(x).data.astype(np.float64) * wide(y).data + wide(z).data)

    monkeypatch.setattr(InterpreterBuilder, "cast_impl", cast_impl)
    monkeypatch.setattr(InterpreterBuilder, "create_fma", create_fma)
    monkeypatch.setattr(
        InterpreterBuilder,
        "create_dot",
        lambda self, a, b, *rest: dot(self, wide(a), wide(b), *rest),
    )
