"""Files that are either whole or absent, whenever the process stops."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import safetensors
import safetensors.torch
import torch

from forerun.errors import ForerunError, first_line
from forerun.utils.atomic import atomic_write


@contextmanager
def _saving(path: Path) -> Iterator[Path]:
    """`atomic_write`, with a failure turned into an error that says how to resume."""
    try:
        with atomic_write(path) as partial:
            yield partial
    except (OSError, safetensors.SafetensorError) as error:
        raise ForerunError(
            f"Could not write {path} ({first_line(error)}); make room on the disk, and the same "
            "command resumes."
        ) from None


def save_text(path: Path, text: str) -> None:
    with _saving(path) as partial:
        partial.write_text(text, "utf-8", errors="replace")


def save_tensors(path: Path, tensors: Mapping[str, torch.Tensor], **metadata: str) -> None:
    plain = {name: tensor.detach().contiguous().cpu() for name, tensor in tensors.items()}
    with _saving(path) as partial:
        partial.write_bytes(safetensors.torch.save(plain, {"format": "pt", **metadata}))


def load_tensors(path: Path, *names: str) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """A file's tensors, or only those named, and its metadata."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in names or file.keys()}, file.metadata()
    except safetensors.SafetensorError as error:
        raise ForerunError(
            f"{path} is damaged ({first_line(error)}); delete it, and run the command again."
        ) from None
