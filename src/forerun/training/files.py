"""Files that are either whole or absent, whenever the process stops."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import safetensors
import safetensors.torch
import torch

from forerun.errors import ForerunError, first_line


@contextmanager
def _atomic(path: Path) -> Iterator[Path]:
    """Yields the path to write to."""
    partial = path.with_suffix(".partial")
    try:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise ForerunError(
            f"Could not write {path} ({first_line(error)}); make room on the disk, and the same "
            "command resumes."
        ) from None
    finally:
        partial.unlink(missing_ok=True)


def save_text(path: Path, text: str) -> None:
    with _atomic(path) as partial:
        partial.write_text(text, "utf-8", errors="replace")


def save_tensors(path: Path, tensors: Mapping[str, torch.Tensor], **metadata: str) -> None:
    plain = {name: tensor.detach().contiguous().cpu() for name, tensor in tensors.items()}
    with _atomic(path) as partial:
        partial.write_bytes(safetensors.torch.save(plain, {"format": "pt", **metadata}))


def load_tensors(path: Path, *names: str) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """Those named, or else all, and the metadata."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in names or file.keys()}, file.metadata()
    except safetensors.SafetensorError as error:
        raise ForerunError(
            f"{path} is damaged ({first_line(error)}); delete it, and run the command again."
        ) from None
