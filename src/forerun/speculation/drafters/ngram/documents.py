"""The user's files as token ids, for a datastore."""

import os
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.checkpoints.tokenizer import Tokenizer
from forerun.errors import ForerunError
from forerun.utils.log import logger
from forerun.utils.progress import progress_bar
from forerun.utils.textfiles import read_text

# Each holds one file's text.
_THREADS = 8
# A guess that moves the progress bar within a file.
_BYTES_A_TOKEN = 3


class Document(NamedTuple):
    """One file to index."""

    path: Path
    named: bool  # by the user, rather than found in a folder


def find_files(paths: Iterable[Path]) -> list[Document]:
    """The files to index.

    Folders are searched to any depth, without their hidden files and folders.
    """
    documents = []
    for path in paths:
        if not path.exists():
            raise ForerunError(f"{path} does not exist; check the path.")
        if not path.is_dir():
            documents.append(Document(path, named=True))
        for folder, subfolders, names in os.walk(path):
            subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
            found = (Path(folder, name) for name in sorted(names) if not name.startswith("."))
            documents += [Document(file, named=False) for file in found if file.is_file()]
    return documents


def tokenize_files(documents: list[Document], tokenizer: Tokenizer) -> Iterator[NDArray[np.int32]]:
    """Each file's ids, in order. The tokenizer releases the GIL, so threads share the files out."""
    stopped = threading.Event()

    def ids_of(document: Document) -> NDArray[np.int32] | None:
        """One file's ids, or None if it was found in a folder and is not text."""
        arrays, left = [np.zeros(0, np.int32)], document.path.stat().st_size
        try:
            for ids in tokenizer.encode_in_chunks(read_text(document.path)):
                if stopped.is_set():
                    break
                arrays.append(np.array(ids, np.int32))
                done = min(left, len(ids) * _BYTES_A_TOKEN)
                advance(done)
                left -= done
        except ForerunError:
            if document.named:
                raise
            return None
        finally:
            advance(left)
        return np.concatenate(arrays)

    skipped = []
    with progress_bar("Indexing", sum(path.stat().st_size for path, _ in documents)) as advance:
        threads = ThreadPoolExecutor(_THREADS)
        try:
            for document, ids in zip(documents, threads.map(ids_of, documents), strict=True):
                if ids is None:
                    skipped.append(document.path)
                elif len(ids):
                    yield ids
        finally:
            stopped.set()
            threads.shutdown(cancel_futures=True)
    if skipped:
        logger.warning("Left out %d files that are not text, such as %s.", len(skipped), skipped[0])
