"""Finds a model's own drafter: the MTP layer among its weights, or an `mtp-*.gguf` beside them."""

from collections.abc import Iterator
from itertools import takewhile
from operator import eq
from pathlib import Path, PurePosixPath

from forerun.checkpoints.checkpoint import Checkpoint, FolderCheckpoint
from forerun.checkpoints.gguf.location import is_mtp_file, parts_of
from forerun.checkpoints.heads import HeadsCheckpoint, find_heads, gguf_heads, mtp_tensors
from forerun.checkpoints.repository import Repository
from forerun.checkpoints.stored import StoredTensor
from forerun.checkpoints.tensors import mtp_files, open_file
from forerun.utils.log import logger


def find_mtp(
    repository: Repository, checkpoint: Checkpoint, may_download: bool = False
) -> HeadsCheckpoint | None:
    """The drafter that comes with a model, or None. Only its tensors can tell: Qwen3-Next's config
    counts no MTP layer, and that of a fine-tune counts one that was dropped.

    `may_download` allows fetching a separate GGUF file from the hub.
    """
    if not isinstance(checkpoint, FolderCheckpoint):
        return gguf_heads(repository) or _beside_gguf(repository, may_download)
    files = list(dict.fromkeys([*checkpoint.files, *mtp_files(repository)]))
    tensors: dict[str, StoredTensor] = {}
    for path in files:
        tensors |= open_file(path)
    if not (own := mtp_tensors(tensors)):
        return None
    return HeadsCheckpoint(repository, "mtp", {}, own, True, checkpoint.scheme, files)


def _beside_gguf(repository: Repository, may_download: bool) -> HeadsCheckpoint | None:
    for name, path in _separate_files(repository):
        if not (may_download or path.is_file()):
            logger.info(
                "The model has an MTP layer in %s, which is not downloaded; "
                "--speculative-model mtp fetches it.",
                name,
            )
            return None
        other = repository.sibling(name)
        if _family(other) == _family(repository):
            return find_heads(other)
    return None


def _separate_files(repository: Repository) -> Iterator[tuple[str, Path]]:
    """The names of the MTP files and their places on this machine: first those that are there, and
    among them those named most like the model."""
    assert repository.gguf
    model = repository.gguf.paths[0]
    snapshots = (folder for folder in model.parents if folder.parent.name == "snapshots")
    home = repository.folder or next(snapshots, model.parent)

    def rank(name: str) -> tuple[bool, int, str]:
        stem = PurePosixPath(name).name.lower().removeprefix("mtp-")
        likeness = sum(takewhile(bool, map(eq, stem, model.name.lower())))
        return not (home / name).is_file(), -likeness, name

    names = {parts_of(name)[0] for name in repository.list_files() if is_mtp_file(name)}
    return ((name, home / name) for name in sorted(names, key=rank))


def _family(repository: Repository) -> tuple[str, object]:
    """The architecture and width of the model that a GGUF file is, or drafts for."""
    assert repository.gguf
    values = repository.gguf.metadata.values
    own = str(values.get("general.architecture"))
    key = "embedding_length_out" if own.endswith("-assistant") else "embedding_length"
    return own.removesuffix("-assistant"), values.get(f"{own}.{key}")
