"""Small copies from the host, which must not wait for the work that a GPU still has queued."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(values: Tensor | NDArray[Any], device: torch.device) -> Tensor:
    # CUDA has read memory that is not pinned by the time the call returns.
    return torch.as_tensor(values).to(device, non_blocking=device.type == "cuda")
