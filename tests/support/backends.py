"""What the conformance tests may expect of each backend."""

from dataclasses import dataclass

import pytest
import torch

from forerun import _native
from support.runs import essence

# Emulation is slow, and stands in only for the sets that this processor lacks.
_SUPPORTED = _native.supported_isas()
ISAS = [name for name in _SUPPORTED if name not in {f"emulated-{real}" for real in _SUPPORTED}]
HAS_GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU; see `make gpu-check`")


class _Near(float):
    def __eq__(self, other):
        return float(self) == pytest.approx(float(other), rel=1e-4, abs=1e-4)


@dataclass(frozen=True)
class BackendUnderTest:
    name: str

    @property
    def bit_exact(self):
        """Plain PyTorch sums in an order that depends on the row count."""
        return self.name == "native" or HAS_GPU

    @property
    def steady(self):
        """Options under which drafts and batches leave the tokens alone."""
        return {} if self.bit_exact else {"dtype": "float32"}

    def essence(self, completion):
        ids, text, logprobs, total, *reasons = exact = essence(completion)
        if self.bit_exact or logprobs is None:
            return exact
        near = [{t: (_Near(e.logprob), e.rank) for t, e in top.items()} for top in logprobs]
        return ids, text, near, _Near(total), *reasons
