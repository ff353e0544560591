"""A model's files, in a folder or on the Hugging Face hub."""

import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forerun.checkpoints.gguf.location import choose, is_gguf, models_among, parts_of
from forerun.checkpoints.stored import leading_bytes
from forerun.errors import ModelError
from forerun.utils.textfiles import read_json_object

if TYPE_CHECKING:
    from forerun.checkpoints.gguf.header import GgufModel
    from forerun.checkpoints.hub import HubFile, HubModel

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".index.json")


class Repository:
    """The files that a model's name leads to. Only those that are asked for are downloaded."""

    def __init__(
        self,
        name: str,
        revision: str | None = None,
        download_dir: str | None = None,
        *,
        for_tokenizer: bool = False,
    ) -> None:
        """Locates a model by its folder, file or hub name.

        With `for_tokenizer`, a tokenizer's own files count for more than a GGUF file beside them,
        unless the name picks that file.
        """
        self.name = name
        self._revision = revision
        self._download_dir = download_dir
        self._for_tokenizer = for_tokenizer
        self._home, self._gguf_choice = _split_name(name)
        self._is_tag = name == f"{self._home}:{self._gguf_choice}"
        path = os.path.expanduser(self._home)
        self.folder = Path(path) if os.path.isdir(path) else None
        if os.path.isfile(path):
            raise ModelError(
                f"{name} is a file but not GGUF; give the folder that holds the model."
            )
        if self.folder is None and (name.startswith((".", "/", "~")) or self._home.count("/") > 1):
            raise ModelError(f"The model {name} does not exist; check the path.")

    def same_as(self, other: "Repository") -> bool:
        if self._gguf_choice != other._gguf_choice:
            return False
        if self.folder and other.folder:
            return self.folder.samefile(other.folder)
        return self.name == other.name and self._revision in (None, other._revision)

    def sibling(self, filename: str) -> "Repository":
        """Another GGUF file of the same folder or hub repository."""
        return Repository(f"{self._home}/{filename}", self._revision, self._download_dir)

    @cached_property
    def gguf(self) -> "GgufModel | None":
        """The GGUF model that the name picks, or the only one where there are no other weights."""
        filename = self._gguf_filename()
        if filename is None:
            return None
        sources = []
        for part in parts_of(filename):
            if (source := self._source_of(part)) is None:
                raise self.missing(part)
            sources.append(source)
        if not self.folder:
            self._hub.check_room([source for source in sources if not isinstance(source, Path)])
        from forerun.checkpoints.gguf.header import open_gguf  # a slow import

        return open_gguf(self.name, sources)

    def find(self, filename: str) -> Path | None:
        """The file's path on this machine, or None if the model has no such file."""
        # A GGUF file is the whole model. Whatever lies beside it may belong to another.
        return None if self.gguf else self._locate(filename)

    def require(self, filename: str) -> Path:
        path = self.find(filename)
        if path is None:
            raise self.missing(filename)
        return path

    def missing(self, what: str) -> ModelError:
        if not self.folder and self._hub.fault:
            return ModelError(
                f"{self.name} is not fully downloaded ({what} is missing). {self._hub.fault}"
            )
        if not self.folder and not self._hub.exists:
            return self._hub.unknown()
        return ModelError(f"{self._home} has no {what}; check that it is a complete model.")

    def json(self, filename: str) -> dict[str, Any]:
        """An optional JSON file's contents; empty if there is no such file."""
        path = self.find(filename)
        return read_json_object(path) if path else {}

    def list_files(self) -> list[str]:
        """The names of the model's files. Where the hub gives no list, those that are cached."""
        if self.folder:
            return _names_under(self.folder)
        try:
            listed = self._hub.list_files()
        except ModelError:  # some mirrors serve files, and nothing else
            if not self._hub.snapshot:
                raise
            listed = None
        if listed is None and self._hub.snapshot:
            return _names_under(self._hub.snapshot)
        return listed or []

    @cached_property
    def _hub(self) -> "HubModel":
        from forerun.checkpoints.hub import HubModel  # a slow import

        return HubModel(self._home, self.name, self._revision, self._download_dir)

    def _gguf_filename(self) -> str | None:
        if choice := self._gguf_choice:
            if not self._is_tag or (is_gguf(choice) and self._source_of(choice)):
                return choice
            names = self.list_files()
            if not self.folder and self._hub.fault and not models_among(names, choice):
                raise self.missing(choice)
            return choose(self._home, names, choice)
        if self._for_tokenizer and any(map(self._locate, ("tokenizer.json", "tokenizer.model"))):
            return None
        # Many GGUF repositories have a config.json too, so the other weights decide.
        try:
            names = self.list_files()
        except ModelError:
            if not self._hub.exists:
                raise
            return None
        others = [name for name in names if "/" not in name and name != "training_args.bin"]
        has_others = any(name.endswith(_WEIGHT_SUFFIXES) for name in others)
        if not models_among(names) or (has_others and "config.json" in names):
            return None
        return choose(self._home, names, None)

    def _source_of(self, filename: str) -> "Path | HubFile | None":
        """Like `_locate`, but it downloads nothing."""
        return self._locate(filename) if self.folder else self._hub.offer(self._checked(filename))

    def _locate(self, filename: str) -> Path | None:
        if not self.folder:
            return self._hub.find(self._checked(filename))
        path = self.folder / self._checked(filename)
        return path if os.path.isfile(path) else None

    def _checked(self, filename: str) -> str:
        if Path(filename).is_absolute() or ".." in Path(filename).parts:
            raise ModelError(f"{self.name} names the file {filename}, outside its own folder.")
        if not filename.isprintable():
            raise ModelError(f"{self.name} names the file {filename!r:.80}, which cannot be one.")
        return filename


def _split_name(name: str) -> tuple[str, str | None]:
    """The folder or hub name, and any GGUF file or tag in it.

    The forms are a file's path, OWNER/REPOSITORY/FILE.gguf and FOLDER_OR_REPOSITORY:TAG.
    """
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        return name, None
    if os.path.isfile(path):
        # Ollama names a file by its digest, with no suffix.
        is_model = is_gguf(name) or leading_bytes(path).startswith(b"GGUF")
        return (str(path.parent), path.name) if is_model else (name, None)
    home, _, tag = name.rpartition(":")
    if home and tag:
        return home, tag
    if not is_gguf(name):
        return name, None
    is_hub_name = not name.startswith((".", "/", "~")) and not os.path.isdir(path.parent)
    if is_hub_name and name.count("/") > 1:
        owner, repository, filename = name.split("/", 2)
        return f"{owner}/{repository}", filename
    if is_hub_name:
        return name, None  # some repositories' own names end in .gguf
    return str(path.parent), path.name


def _names_under(folder: Path) -> list[str]:
    """The files in a folder, and the GGUF files one level down.

    Large GGUF models have a subfolder for each quantization; nothing lies deeper.
    """
    paths = [*folder.glob("*"), *folder.glob("*/*.gguf")]
    return sorted(path.relative_to(folder).as_posix() for path in paths if path.is_file())
