"""A tensor that lies in a file and has not been read yet."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from forerun.backends.quantized_weight import QuantSpec
from forerun.errors import ModelError

_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class StoredTensor:
    shape: tuple[int, ...]
    dtype: str  # numpy's name
    read: Callable[[], NDArray[Any]]
    quant_spec: QuantSpec | None = None  # of a quantized matrix, which `read` expands to float32


def leading_bytes(path: Path) -> bytes:
    """The start of a file of weights. A clone made without Git LFS has only a pointer there."""
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except OSError as error:
        raise ModelError(f"Cannot read {path} ({error.strerror}); check the path.") from None
    if start == _LFS_POINTER:
        raise ModelError(
            f"{path} is a Git LFS pointer, not the data itself; run `git lfs pull` in its folder."
        )
    return start


def damaged(path: Path, reason: str) -> ModelError:
    return ModelError(f"{path} is truncated or damaged ({reason}); {download_again(path)}.")


def download_again(path: Path) -> str:
    """Advice for a bad file. The hub's cache would only link to the same bytes again."""
    return f"delete {path.resolve() if path.is_symlink() else 'it'} and download it again"


def damaged_tokenizer(name: object, reason: str) -> ModelError:
    return ModelError(
        f"The tokenizer in {name} is damaged ({reason}); download it again, or name another with "
        "--tokenizer."
    )
