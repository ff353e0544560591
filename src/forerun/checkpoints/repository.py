"""A model's files, in a folder or on the Hugging Face hub."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forerun.checkpoints.gguf.location import choose, is_gguf, models_among, parts_of
from forerun.errors import ModelError, first_line
from forerun.utils.log import logger
from forerun.utils.textfiles import read_json_object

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
        self._download_dir = download_dir and os.path.expanduser(download_dir)
        self._reached = False  # a file has been found, so the model exists
        self._hub_has_answered = False
        self._hub_fault: ModelError | None = None  # why the cache has to do without the hub
        self._home, self._gguf_choice = _split_name(name)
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
        if not filename.isprintable():
            raise ModelError(f"{self.name} names the file {filename!r:.80}, which cannot be one.")
        if self.folder:
            path = self.folder / filename
            return path if os.path.isfile(path) else None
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
        if self._hub_fault:
            return ModelError(
                f"{self.name} is not fully downloaded ({what} is missing). {self._hub_fault}"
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

        cache = Path(self._download_dir or constants.HF_HUB_CACHE)
        root = cache / f"models--{self._home.replace('/', '--')}"
        reference = root / "refs" / (self._revision or "main")
        commit = reference.read_text().strip() if reference.is_file() else self._revision
        return root / "snapshots" / commit if commit else None

    def _from_hub(self, filename: str) -> Path | None:
        import huggingface_hub as hub

        where: dict[str, Any] = {"revision": self._revision, "cache_dir": self._download_dir}
        with self._explained(filename):
            cached = hub.try_to_load_from_cache(self._home, filename, **where)
        if cached is not None or not self._can_ask_hub(filename):
            # The cache also remembers files that do not exist.
            return Path(cached) if isinstance(cached, str) else None
        logger.debug("Asking the hub for %s of %s.", filename, self.name)
        with self._explained(filename):
            return self._download(filename, where)

    def _can_ask_hub(self, filename: str) -> bool:
        """`hf download` does not note which files a model lacks. Its copy must still open without
        a connection or a token, and without waiting out the retries of a download."""
        import huggingface_hub as hub

        if self._reached and not self._hub_has_answered and not self._hub_fault:
            try:
                with self._explained("the rest"), self._unless_absent():
                    url = hub.hf_hub_url(self._home, filename, revision=self._revision)
                    hub.get_hf_file_metadata(url)
                self._hub_has_answered = True
            except ModelError as fault:
                self._hub_fault = fault
        return not self._hub_fault

    def _download(self, filename: str, where: dict[str, Any]) -> Path | None:
        """Once the hub has answered, its silence is more likely a blip than a lost connection."""
        import huggingface_hub as hub
        from huggingface_hub import errors

        def attempt() -> Path | None:
            with self._unless_absent():
                return Path(hub.hf_hub_download(self._home, filename, **where))
            return None

        for pause in _RETRY_SECONDS if self._hub_has_answered else ():
            with suppress(errors.LocalEntryNotFoundError):
                return attempt()
            time.sleep(pause)
        path = attempt()
        self._hub_has_answered = True
        return path

    @contextmanager
    def _unless_absent(self) -> Iterator[None]:
        """Mirrors answer 404 without the hub's error code, which the client takes for a failed
        connection. For a model that is known to exist, that too means no such file."""
        from huggingface_hub import errors

        try:
            yield
        except errors.RemoteEntryNotFoundError:
            pass
        except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
            reply = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__
            is_bare_404 = type(reply) is errors.HfHubHTTPError and reply.response.status_code == 404
            if not (is_bare_404 and self._reached):
                raise

    @contextmanager
    def _explained(self, wanted: str) -> Iterator[None]:
        from huggingface_hub import constants, errors

        try:
            yield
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
            if constants.HF_HUB_OFFLINE:
                raise ModelError(
                    f"The hub is not asked for {self.name} while HF_HUB_OFFLINE is set; unset it, "
                    "or give a folder."
                ) from None
            # This one only says that the cache could not stand in for the hub.
            is_wrapper = isinstance(error, errors.LocalEntryNotFoundError)
            reason = first_line((is_wrapper and error.__cause__) or error)
            raise ModelError(
                f"Could not download {wanted} of {self.name} from the hub ({reason}); check the "
                "name, the connection and the disk, and try again."
            ) from None


def _split_name(name: str) -> tuple[str, str | None]:
    """The folder or hub name, and any GGUF file or tag in it.

    The forms are PATH.gguf, OWNER/REPOSITORY/FILE.gguf and FOLDER_OR_REPOSITORY:TAG.
    """
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        return name, None
    home, _, tag = name.rpartition(":")
    if home and tag and not os.path.isfile(path):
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
    """Large GGUF models have a subfolder for each quantization; nothing lies deeper."""
    paths = [*folder.glob("*"), *folder.glob("*/*.gguf")]
    return sorted(path.relative_to(folder).as_posix() for path in paths if path.is_file())
