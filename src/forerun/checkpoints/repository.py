"""A model's files, in a folder or on the Hugging Face hub."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forerun.checkpoints.gguf.location import choose, is_gguf, models_among, parts_of
from forerun.errors import ModelError, first_line
from forerun.log import logger
from forerun.textfiles import read_json_object

if TYPE_CHECKING:
    from forerun.checkpoints.gguf.header import GgufModel

_RETRY_SECONDS = (1, 4)


class Repository:
    """Downloads only the files that are asked for, and never asks the hub about a cached one."""

    def __init__(
        self, name: str, revision: str | None = None, download_dir: str | None = None
    ) -> None:
        self.name = name
        self._revision = revision
        self._download_dir = download_dir
        self._reached = False  # a file has been found, so the model exists
        self._has_downloaded = False
        self._offline = False
        self._home, self._gguf_choice = _split_name(name)
        path = Path(self._home).expanduser()
        self.folder = path if path.is_dir() else None
        if path.is_file():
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

    @cached_property
    def gguf(self) -> "GgufModel | None":
        """The GGUF model that the name picks, or the only one of a folder without a config."""
        choice = self._gguf_choice
        if choice and is_gguf(choice):
            filename = choice
        elif choice or (self.folder and not self._locate("config.json")):
            names = self.list_files(enough=lambda names: bool(models_among(names, choice)))
            if not choice and not models_among(names):
                return None
            filename = choose(self._home, names, choice)
        else:
            return None
        paths = []
        for part in parts_of(filename):
            if (path := self._locate(part)) is None:
                raise self.missing(part)
            paths.append(path)
        from forerun.checkpoints.gguf.header import open_gguf  # a slow import

        return open_gguf(self.name, paths)

    def find(self, filename: str) -> Path | None:
        """The file's path on this machine, or None if the model has no such file."""
        # A GGUF file is the whole model. Whatever lies beside it may belong to another.
        return None if self.gguf else self._locate(filename)

    def _locate(self, filename: str) -> Path | None:
        if Path(filename).is_absolute() or ".." in Path(filename).parts:
            raise ModelError(f"{self.name} names the file {filename}, outside its own folder.")
        if self.folder:
            path = self.folder / filename
            return path if path.is_file() else None
        found = self._from_hub(filename)
        if found and not self._reached:
            self._reached = True
            # Later files come from the same commit as this one.
            self._revision = found.parents[len(Path(filename).parts) - 1].name
        return found

    def require(self, filename: str) -> Path:
        path = self.find(filename)
        if path is None:
            raise self.missing(filename)
        return path

    def missing(self, what: str) -> ModelError:
        if self._offline:
            return ModelError(
                f"{self.name} is not fully downloaded ({what} is missing) and the hub cannot be "
                "reached; connect and try again."
            )
        if "gguf" in self.name.lower() and not self._gguf_choice:
            return ModelError(
                f"{self.name} has no {what}; pick a GGUF file, as in {self.name}:Q4_K_M."
            )
        return ModelError(f"{self._home} has no {what}; check that it is a complete model.")

    def json(self, filename: str) -> dict[str, Any]:
        """An optional JSON file's contents; empty if there is no such file."""
        path = self.find(filename)
        return read_json_object(path) if path else {}

    def list_files(self, enough: Callable[[list[str]], bool]) -> list[str]:
        """The names of the model's files. The hub is not asked if those downloaded are `enough`."""
        if self.folder:
            return _names_under(self.folder)
        import huggingface_hub as hub

        downloaded = _names_under(snapshot) if (snapshot := self._snapshot()) else []
        if enough(downloaded):
            return downloaded
        with self._explained("the list of files"):
            return sorted(hub.list_repo_files(self._home, revision=self._revision))

    def _snapshot(self) -> Path | None:
        """The hub cache's folder for this revision."""
        from huggingface_hub import constants

        cache = Path(self._download_dir or constants.HF_HUB_CACHE).expanduser()
        root = cache / f"models--{self._home.replace('/', '--')}"
        reference = root / "refs" / (self._revision or "main")
        commit = reference.read_text().strip() if reference.is_file() else self._revision
        return root / "snapshots" / commit if commit else None

    def _from_hub(self, filename: str) -> Path | None:
        import huggingface_hub as hub
        from huggingface_hub import errors

        where: dict[str, Any] = {"revision": self._revision, "cache_dir": self._download_dir}
        with self._explained(filename):
            cached = hub.try_to_load_from_cache(self._home, filename, **where)
            if cached is not None or self._offline:
                # The cache also remembers files that do not exist.
                return Path(cached) if isinstance(cached, str) else None
            logger.debug("Asking the hub for %s of %s.", filename, self.name)
            try:
                return self._download(filename, where)
            except errors.LocalEntryNotFoundError:
                if not self._reached:
                    raise
                self._offline = True
            except errors.EntryNotFoundError:
                pass
            return None

    def _download(self, filename: str, where: dict[str, Any]) -> Path:
        """Once the hub has answered, its silence is more likely a blip than a lost connection."""
        import huggingface_hub as hub
        from huggingface_hub import errors

        for pause in _RETRY_SECONDS if self._has_downloaded else ():
            with suppress(errors.LocalEntryNotFoundError):
                return Path(hub.hf_hub_download(self._home, filename, **where))
            time.sleep(pause)
        path = Path(hub.hf_hub_download(self._home, filename, **where))
        self._has_downloaded = True
        return path

    @contextmanager
    def _explained(self, wanted: str) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except errors.LocalEntryNotFoundError as error:
            raise ModelError(
                f"{self.name} is not a folder, is not downloaded, and the hub did not provide it "
                f"({first_line(error.__cause__ or error)}); check the name and the connection."
            ) from None
        except errors.GatedRepoError:
            raise ModelError(
                f"{self.name} is gated; accept its terms on the hub and run `hf auth login`."
            ) from None
        except errors.RevisionNotFoundError:
            raise ModelError(f"{self.name} has no revision {self._revision}; check it.") from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise ModelError(
                f"{self.name} is neither a folder nor a model on the hub; check the name, or run "
                "`hf auth login` if it is private."
            ) from None
        except Exception as error:  # the HTTP client's errors share no base class with OSError
            raise ModelError(
                f"Could not download {wanted} of {self.name} ({first_line(error)}); check the "
                "name, the connection and the disk, and try again."
            ) from None


def _split_name(name: str) -> tuple[str, str | None]:
    """The folder or hub name, and any GGUF file or tag in it.

    The forms are PATH.gguf, OWNER/REPOSITORY/FILE.gguf and FOLDER_OR_REPOSITORY:TAG.
    """
    path = Path(name).expanduser()
    if path.is_dir():
        return name, None
    home, _, tag = name.rpartition(":")
    if home and tag and not path.is_file():
        return home, tag
    if not is_gguf(name):
        return name, None
    if name.count("/") > 1 and not name.startswith((".", "/", "~")) and not path.parent.is_dir():
        owner, repository, filename = name.split("/", 2)
        return f"{owner}/{repository}", filename
    if not path.parent.is_dir() and name.count("/") == 1 and not name.startswith((".", "~")):
        return name, None  # some repositories' own names end in .gguf
    return str(path.parent), path.name


def _names_under(folder: Path) -> list[str]:
    """Large GGUF models have a subfolder for each quantisation; nothing lies deeper."""
    paths = [*folder.glob("*"), *folder.glob("*/*.gguf")]
    return sorted(path.relative_to(folder).as_posix() for path in paths if path.is_file())
