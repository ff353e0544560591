"""Copies between the host and a device. Only a download waits for a GPU's queued work."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forerun.backends.backend import index_of


def upload(values: Tensor | NDArray[Any], device: torch.device) -> Tensor:
    return staged(values, device).to(device, non_blocking=device.type == "cuda")


def staged(values: Tensor | NDArray[Any], device: torch.device) -> Tensor:
    """The values in host memory that the device can copy from later. From any other, CUDA may
    first wait for its queue. PyTorch keeps pinned memory until its copy is done."""
    values = torch.as_tensor(values)
    return values.pin_memory() if device.type == "cuda" else values


def download(values: Tensor) -> NDArray[Any]:
    return values.cpu().numpy()


def download_later(values: Tensor) -> Callable[[], NDArray[Any]]:
    """Queues a download. The function waits for it, but not for work that was queued after it."""
    if not values.is_cuda:
        return partial(download, values)
    host = torch.empty(values.shape, dtype=values.dtype, pin_memory=True)
    host.copy_(values, non_blocking=True)
    done = torch.cuda.current_stream(values.device).record_event()

    def wait() -> NDArray[Any]:
        done.synchronize()
        return host.cpu().numpy()

    return wait


def device_index(rows: list[int], device: torch.device) -> slice | Tensor:
    """An index for these rows. With a list, PyTorch would wait for the device."""
    index = index_of(rows)
    return index if isinstance(index, slice) else upload(np.array(rows, np.int64), device)
