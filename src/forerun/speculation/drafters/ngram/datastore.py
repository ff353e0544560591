"""A suffix array over the user's documents, in one memory-mapped safetensors file.

Format version 1:
    metadata   format_version, tokenizer (its name), tokenizer_fingerprint, crc32 (of both arrays)
    tokens     uint8 [n, 2 or 4]: big-endian ids, so that bytes sort as ids do. After each
               document comes a separator with every bit set.
    suffixes   int32 [n]: the places in `tokens`, sorted by the text that starts there
"""

import json
import shutil
import tempfile
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from numpy.typing import NDArray

from forerun.checkpoints.tensors import open_safetensors
from forerun.checkpoints.tokenizer import Tokenizer
from forerun.errors import ModelError, first_line
from forerun.utils.atomic import atomic_write, scratch_file

FORMAT_VERSION = "1"
FILE_NAME = "datastore.safetensors"
# The suffix sorter indexes bytes with 31 bits.
MOST_TOKENS = 500_000_000


def _checksum(tokens: NDArray[Any], suffixes: NDArray[Any]) -> str:
    return str(zlib.crc32(suffixes.data, zlib.crc32(tokens.data)))


def write_datastore(folder: Path, documents: Iterable[NDArray[Any]], tokenizer: Tokenizer) -> int:
    """Indexes the documents into a datastore in `folder`.

    Returns the number of tokens. An earlier datastore stays whole until the new one is.
    """
    from pydivsufsort import divsufsort

    width = 2 if max(tokenizer.vocabulary.values()) < 0xFFFF else 4
    text = bytearray()
    for document in documents:
        text += document.astype(f">u{width}").tobytes() + b"\xff" * width
        if len(text) > MOST_TOKENS * width:
            raise ModelError(f"A datastore holds at most {MOST_TOKENS:,} tokens; index less text.")
    if not text:
        raise ModelError("The files hold no text to index; check the paths.")
    tokens = np.frombuffer(text, np.uint8)
    suffixes = divsufsort(tokens)  # of bytes, so far
    suffixes = (suffixes[suffixes % width == 0] // width).astype(np.int32)
    metadata = {
        "format_version": FORMAT_VERSION,
        "tokenizer": tokenizer.name,
        "tokenizer_fingerprint": tokenizer.fingerprint,
        "crc32": _checksum(tokens, suffixes),
    }
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with atomic_write(folder / FILE_NAME, shared=True) as partial:
            _save(partial, tokens.reshape(-1, width), suffixes, metadata)
    except OSError as error:
        raise ModelError(
            f"Cannot write the datastore in {folder} ({first_line(error)}); check the path and "
            "the free space."
        ) from None
    return len(suffixes)


def _save(path: Path, tokens: NDArray[Any], suffixes: NDArray[Any], metadata: Any) -> None:
    """Writes the safetensors file directly.

    The library would go through a hidden file, which a kill leaves, or a copy in memory.
    """
    middle, end = suffixes.nbytes, suffixes.nbytes + tokens.nbytes
    header = {
        "__metadata__": metadata,
        "suffixes": {"dtype": "I32", "shape": suffixes.shape, "data_offsets": [0, middle]},
        "tokens": {"dtype": "U8", "shape": tokens.shape, "data_offsets": [middle, end]},
    }
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode(errors="replace")
    text += b" " * (-len(text) % 8)  # aligns the arrays
    with path.open("wb") as file:
        file.writelines([len(text).to_bytes(8, "little"), text, suffixes.data, tokens.data])


@contextmanager
def _private_copy(path: Path) -> Iterator[Path]:
    """A copy to map, whose name is then removed. A process dies of SIGBUS when a file that it has
    mapped is overwritten by a shorter one, as `cp` does it."""
    for folder in (path.parent, Path(tempfile.gettempdir())):
        with ExitStack() as stack:
            try:
                copy = stack.enter_context(scratch_file(folder / path.name))
                copy.chmod(0o600)
                shutil.copyfile(path, copy)
            except OSError as error:
                reason = error.strerror
                continue
            yield copy
            return
    raise ModelError(
        f"Cannot copy the datastore {path.parent} to use it ({reason}); it needs as much free "
        "space as its size, in its folder or in TMPDIR."
    )


class Datastore:
    """An open datastore. What happens to its file no longer concerns it."""

    def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
        path = folder / FILE_NAME
        remedy = "build it again with `forerun index`."
        if not path.is_file():
            raise ModelError(f"There is no datastore in {folder}; make one with `forerun index`.")
        damaged = ModelError(f"The datastore {folder} is damaged; {remedy}")
        with _private_copy(path) as copy:
            try:
                arrays = open_safetensors(copy, mapped=True)
                with safetensors.safe_open(copy, "numpy") as file:
                    metadata = file.metadata() or {}
                version = metadata["format_version"]
                if version == FORMAT_VERSION:
                    tokens, suffixes = arrays["tokens"].read(), arrays["suffixes"].read()
            except (ValueError, KeyError):
                raise damaged from None
        if version != FORMAT_VERSION:
            raise ModelError(f"The datastore {folder} has format {version}; upgrade forerun.")
        if metadata.get("tokenizer_fingerprint") != tokenizer.fingerprint:
            raise ModelError(
                f"The datastore {folder} was built for the tokenizer of "
                f"{metadata.get('tokenizer')}, not of {tokenizer.name}; {remedy}"
            )
        shaped = tokens.shape in ((suffixes.size, 2), (suffixes.size, 4))
        typed = (tokens.dtype.name, suffixes.dtype.name) == ("uint8", "int32")
        if not (shaped and typed) or metadata.get("crc32") != _checksum(tokens, suffixes):
            raise damaged

        self._width = int(tokens.shape[1])
        self._ids = np.asarray(tokens).view(f">u{self._width}").ravel()
        self._bytes = tokens.data.cast("B")
        self._suffixes = suffixes.data.cast("B").cast("i")
        self._separator = 256**self._width - 1

    def longest_match(self, tokens: Sequence[int]) -> tuple[int, range]:
        """The longest ending of `tokens` that occurs, and its range in the suffix array."""
        text = np.minimum(tokens, self._separator).astype(f">u{self._width}").tobytes()

        def first_place(length: int) -> int | None:
            ending = text[-length * self._width :]
            first = bisect_left(self._suffixes, ending, key=lambda at: self._read(at, length))
            found = first < len(self._suffixes)
            return first if found and self._read(self._suffixes[first], length) == ending else None

        # If an ending occurs, so does each shorter one.
        length = bisect_left(range(1, len(tokens) + 1), True, key=lambda n: first_place(n) is None)
        first = first_place(length) if length else None
        if first is None:
            return 0, range(0)
        ending = text[-length * self._width :]
        end = bisect_right(self._suffixes, ending, first, key=lambda at: self._read(at, length))
        return length, range(first, end)

    def following(self, rank: int, length: int, count: int) -> list[int]:
        """Up to `count` tokens after the match at this rank, within its document."""
        start = self._suffixes[rank] + length
        tokens: list[int] = self._ids[start : start + count].tolist()
        return tokens[: tokens.index(self._separator)] if self._separator in tokens else tokens

    def _read(self, place: int, length: int) -> bytes:
        return bytes(self._bytes[place * self._width : (place + length) * self._width])
