"""The user's files as token ids, for a datastore."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.checkpoints.tokenizer import Tokenizer
from forerun.errors import ForerunError
from forerun.utils.log import logger
from forerun.utils.progress import progress_bar
from forerun.utils.textfiles import read_text

# The tokenizer needs about a hundred bytes for each character in hand, and shares pieces out
# among the cores.
_PIECE_CHARACTERS = 1 << 15
_PIECES_AT_ONCE = 32


class Document(NamedTuple):
    path: Path
    named: bool  # by the user, rather than found in a folder


def find_files(paths: Iterable[Path]) -> list[Document]:
    """Folders are searched to any depth, without their hidden files and folders."""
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
    skipped = []
    with progress_bar("Indexing", sum(path.stat().st_size for path, _ in documents)) as advance:
        for path, named in documents:
            try:
                pieces = list(_pieces(read_text(path)))
            except ForerunError:
                if named:
                    raise
                skipped.append(path)
                continue
            arrays = []
            for start in range(0, len(pieces), _PIECES_AT_ONCE):
                batch = pieces[start : start + _PIECES_AT_ONCE]
                arrays += [np.array(ids, np.int32) for ids in tokenizer.encode_all(batch, False)]
                advance(sum(map(len, batch)))
            if arrays:
                yield np.concatenate(arrays)
    if skipped:
        logger.warning("Left out %d files that are not text, such as %s.", len(skipped), skipped[0])


def _pieces(text: str) -> Iterator[str]:
    """Cuts before a line break or a space, where a tokenizer would cut too."""
    start = 0
    while start < len(text):
        end = start + _PIECE_CHARACTERS
        if end < len(text):
            cuts = (text.rfind(mark, start + 1, end) for mark in "\n ")
            end = next((cut for cut in cuts if cut > 0), end)
        yield text[start:end]
        start = end
