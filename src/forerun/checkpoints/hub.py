"""One model on the Hugging Face hub, through that library's downloads and cache."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import numpy as np
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from numpy.typing import NDArray

from forerun.checkpoints.stored import damaged
from forerun.errors import ModelError, first_line
from forerun.utils.log import logger
from forerun.utils.pinned_file import PinnedFile

_RETRY_SECONDS = (1, 4)
_MOST_SKIPPED_BYTES = 64 << 20


class HubModel:
    """The files of one commit, each downloaded when it is first asked for.

    The first request finds the revision's current commit. If it fails, the cached copy serves
    and the hub is not asked again.
    """

    def __init__(
        self, repo_id: str, name: str, revision: str | None, download_dir: str | None
    ) -> None:
        self._repo_id = repo_id
        self._name = name  # as the user wrote it
        self._revision = revision
        self._cache_dir = download_dir and os.path.expanduser(download_dir)
        self._commit: str | None = None
        self._found: dict[str, Path | None] = {}
        self._offered: dict[str, Path | HubFile | None] = {}
        self.fault: ModelError | None = None  # why the cached copy serves

    @property
    def exists(self) -> bool:
        """Whether the model is known to exist. A mirror's plain "not found" does not show it."""
        return bool(self._commit or self.fault)

    def find(self, filename: str) -> Path | None:
        """The file's path on this machine, or None if the model has no such file."""
        if filename not in self._found:
            self._found[filename] = self._fetch(filename)
        return self._found[filename]

    def offer(self, filename: str) -> "Path | HubFile | None":
        """Like `find`, but a file that would have to be downloaded is only described."""
        if filename not in self._offered:
            size = self._size_to_download(filename)
            self._offered[filename] = HubFile(self, filename, size) if size else self.find(filename)
        return self._offered[filename]

    def _size_to_download(self, filename: str) -> int | None:
        """None where `find` has nothing to download, or must say what is wrong."""
        if not self.exists and not self._resolve(filename) and not self.fault:
            self._found[filename] = None
        if not self._commit or self.fault or filename in self._found:
            return None
        if isinstance(
            hub.try_to_load_from_cache(filename=filename, **self._where(self._commit)), str
        ):
            return None
        with suppress(ModelError), self._explained(filename):
            url = hub.hf_hub_url(self._repo_id, filename, revision=self._commit)
            found = hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
            # An earlier commit may have had the same file.
            return None if (self._blobs / str(found.etag)).is_file() else found.size
        return None

    @property
    def _blobs(self) -> Path:
        """The folder in which the hub's client keeps this model's files, named by their hashes."""
        cache = Path(self._cache_dir or constants.HF_HUB_CACHE).absolute()
        return cache / f"models--{self._repo_id.replace('/', '--')}" / "blobs"

    def check_room(self, files: "list[HubFile]") -> None:
        """Refuses files that the disk cannot take, counting what broken downloads have left."""
        blobs, cache = self._blobs, self._blobs.parents[1]
        size = sum(file.size for file in files)
        with suppress(OSError):
            begun = sum(path.stat().st_size for path in blobs.glob("*.incomplete"))
            free = shutil.disk_usage(next(path for path in blobs.parents if path.exists())).free
            if size > free + begun:
                raise ModelError(
                    f"{self._name} is too large: it has {size / 1e9:.1f} GB, and the disk of "
                    f"{cache} has {free / 1e9:.1f} GB free; use a smaller file, or --download-dir."
                )

    def read_range(self, filename: str, start: int, size: int) -> bytes | None:
        """Part of a file, or None if the server does not give it."""
        url = hub.hf_hub_url(self._repo_id, filename, revision=self._commit)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{start + size - 1}"}
        headers["Accept-Encoding"] = "identity"
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with (
            suppress(ModelError),
            self._explained(filename),
            hub.get_session().stream(
                "GET", url, headers=headers, follow_redirects=True, timeout=timeout
            ) as response,
        ):
            # Some mirrors ignore the range, and send the file from its start.
            skipped = {206: 0, 200: start}.get(response.status_code)
            if skipped is None or skipped > _MOST_SKIPPED_BYTES:
                return None
            data = bytearray()
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) >= skipped + size:
                    return bytes(data[skipped : skipped + size])
        return None

    def list_files(self) -> list[str] | None:
        """The names of the commit's files, or None if only the cached copy can say."""
        if not self.exists:
            self._resolve("config.json")
        if self.fault:
            return None
        with self._explained("the list of files"):
            revision = self._commit or self._revision
            return sorted(hub.list_repo_files(self._repo_id, revision=revision))

    @cached_property
    def snapshot(self) -> Path | None:
        """The cache's folder for the revision, however few files it holds."""
        where = self._where(self._commit or self._revision)
        with suppress(errors.LocalEntryNotFoundError, errors.HFValidationError):
            folder = hub.snapshot_download(**where, local_files_only=True, ignore_patterns="*")
            return Path(folder)
        return None

    def _fetch(self, filename: str) -> Path | None:
        if not self.exists and not self._resolve(filename) and not self.fault:
            return None
        if self.fault:
            return self._cached(filename)
        logger.debug("Asking the hub for %s of %s.", filename, self._name)
        with self._explained(filename):
            if not any(self._found.values()) and self._commit != self._revision:
                # Only a download by the revision's name notes its commit, for use without the hub.
                with suppress(errors.LocalEntryNotFoundError):
                    self._download(filename, self._revision)
            # The hub has answered before, so its silence is more likely a blip than an outage.
            for pause in _RETRY_SECONDS:
                with suppress(errors.LocalEntryNotFoundError):
                    return self._download(filename, self._commit)
                time.sleep(pause)
            return self._download(filename, self._commit)

    def _resolve(self, filename: str) -> bool:
        """Asks once for the revision's commit. Returns whether the hub has this file."""
        try:
            with self._explained(filename):
                return self._ask(filename)
        except ModelError as fault:
            if not self.snapshot:
                raise
            self.fault = fault
            if not constants.HF_HUB_OFFLINE:
                logger.info("The hub does not give %s now, so its cached copy is used.", self._name)
            return False

    def _ask(self, filename: str) -> bool:
        url = hub.hf_hub_url(self._repo_id, filename, revision=self._revision)
        try:
            metadata = hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        except errors.RemoteEntryNotFoundError as error:
            self._commit = error.response.headers.get(constants.HUGGINGFACE_HEADER_X_REPO_COMMIT)
            return False
        except errors.HfHubHTTPError as error:
            if _is_plain_404(error) and not self._cached(filename):
                return False
            raise
        if not metadata.commit_hash:  # as from a proxy's page for logging in
            raise errors.FileMetadataError("the answer names no commit")
        self._commit = metadata.commit_hash
        return True

    def _download(self, filename: str, revision: str | None) -> Path | None:
        try:
            return Path(hub.hf_hub_download(filename=filename, **self._where(revision)))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.LocalEntryNotFoundError as error:
            if _is_plain_404(error.__cause__):
                return None
            raise

    def _cached(self, filename: str) -> Path | None:
        found = hub.try_to_load_from_cache(filename=filename, **self._where(self._revision))
        return Path(found) if isinstance(found, str) else None

    def _where(self, revision: str | None) -> dict[str, Any]:
        return {"repo_id": self._repo_id, "revision": revision, "cache_dir": self._cache_dir}

    def unknown(self) -> ModelError:
        return ModelError(
            f"{self._name} is neither a folder nor a model on the hub; check the name, or run "
            "`hf auth login` if it is private."
        )

    @contextmanager
    def _explained(self, wanted: str) -> Iterator[None]:
        name = self._name
        try:
            yield
        except errors.GatedRepoError:
            raise ModelError(
                f"{name} is gated; accept its terms on the hub and run `hf auth login`."
            ) from None
        except errors.RevisionNotFoundError:
            raise ModelError(f"{name} has no revision {self._revision}; check it.") from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise self.unknown() from None
        except Exception as error:  # the HTTP client's errors share no base class with OSError
            if constants.HF_HUB_OFFLINE:
                raise ModelError(
                    f"The hub is not asked for {name} while HF_HUB_OFFLINE is set; unset it, "
                    "or give a folder."
                ) from None
            # This one only says that the cache could not stand in for the hub.
            is_wrapper = isinstance(error, errors.LocalEntryNotFoundError)
            reason = first_line((is_wrapper and error.__cause__) or error)
            raise ModelError(
                f"Could not download {wanted} of {name} from the hub ({reason}); check the "
                "name, the connection and the disk, and try again."
            ) from None


class HubFile:
    """Implements `RemoteFile`: a file whose header can be judged before the download."""

    def __init__(self, model: HubModel, filename: str, size: int) -> None:
        self.size = size
        self._model = model
        self._filename = filename
        self._downloaded: PinnedFile | None = None

    @property
    def path(self) -> Path:
        return self._downloaded.path if self._downloaded else Path(self._filename)

    def read(self, start: int, size: int) -> NDArray[np.uint8]:
        if not self._downloaded and (data := self._model.read_range(self._filename, start, size)):
            return np.frombuffer(data, np.uint8)
        return self.download().read(start, size)

    def download(self) -> PinnedFile:
        if not self._downloaded:
            path = self._model.find(self._filename)
            if path is None:
                raise ModelError(f"The hub no longer has {self._filename}; try again.")
            if (file := PinnedFile(path)).size != self.size:
                raise damaged(path, f"the hub's copy has {self.size} bytes")
            self._downloaded = file
        return self._downloaded


def _is_plain_404(error: BaseException | None) -> bool:
    """Whether this is a 404 without the hub's error code, as mirrors send for an absent file."""
    return type(error) is errors.HfHubHTTPError and error.response.status_code == 404
