"""The output folder, and the unfinished run that lies hidden in it."""

import fcntl
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor

from forerun.checkpoints.heads import find_heads
from forerun.checkpoints.repository import Repository
from forerun.errors import ForerunError, ModelError
from forerun.training.files import load_tensors, save_tensors, save_text
from forerun.training.schedule import TrainingState
from forerun.utils.textfiles import read_json_object

_VERSION = 1
# The config comes last, so that nothing loads before all is in place.
_DRAFTER_FILES = ("model.safetensors", "medusa_lm_head.safetensors", "README.md", "config.json")


class Workspace:
    """The paths and saved state of a run, under OUTPUT/.training."""

    def __init__(self, output: Path) -> None:
        self.output = output
        self.folder = output / ".training"
        self.features = self.folder / "features"
        self.start = self.folder / "start"  # the heads before any step
        self.finished = self.folder / "finished"
        self._settings = self.folder / "settings.json"
        self._progress = self.folder / "progress.json"
        self._weights = self.folder / "checkpoint.safetensors"
        self._publishing = self.folder / "publishing"

    def check_output(self, force: bool) -> None:
        if self.output.is_file():
            raise ForerunError(f"{self.output} is a file; give a folder for the drafter.")
        clashes = [name for name in _DRAFTER_FILES if (self.output / name).exists()]
        if not clashes or self._publishing.exists():
            return
        heads = None
        with suppress(ModelError):
            heads = find_heads(Repository(str(self.output)))
        if heads is None or heads.has_backbone:
            raise ForerunError(
                f"{self.output} holds a {clashes[0]} that is not a drafter's, and would lose it; "
                "choose another folder."
            )
        if not force:
            raise ForerunError(f"{self.output} already holds a drafter; --force replaces it.")

    @contextmanager
    def opened(self, settings: dict[str, Any], force: bool) -> Iterator[None]:
        """Locks the workspace for one run.

        An unfinished run is kept if its settings are the same.
        """
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / "lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ForerunError(f"Another run is training into {self.output}.") from None
            settings = settings | {"version of forerun": _VERSION}
            earlier = read_json_object(self._settings) if self._settings.exists() else {}
            changed = [name for name in settings if earlier.get(name) != settings[name]]
            if earlier and changed and not force:
                raise ForerunError(
                    f"{self.output} holds an unfinished run with another {changed[0]}; repeat its "
                    "command to resume it, or add --force to start again."
                )
            if changed:
                self._clear()
                save_text(self._settings, json.dumps(settings))
            yield

    def save(self, progress: TrainingState, weights: dict[str, Tensor] | None = None) -> None:
        """Saves the run. The weights may be left out if no step has changed them."""
        text = json.dumps(asdict(progress))
        if weights:
            save_tensors(self._weights, weights, progress=text)
        save_text(self._progress, text)

    def load(self) -> tuple[TrainingState, dict[str, Tensor]]:
        progress = TrainingState(
            **read_json_object(self._progress) if self._progress.exists() else {}
        )
        if not self._weights.exists():
            if progress.steps:
                raise ForerunError(f"{self._weights} is lost; delete {self.folder} to start again.")
            return progress, {}
        weights, metadata = load_tensors(self._weights)
        own = TrainingState(**json.loads(metadata["progress"]))
        return own if own.steps > progress.steps else progress, weights

    def publish(self) -> None:
        """Moves the finished drafter into place. Other files in the folder are left alone."""
        self._publishing.touch()
        for name in reversed(_DRAFTER_FILES):
            (self.output / name).unlink(missing_ok=True)
        for name in _DRAFTER_FILES:
            if (self.finished / name).exists():
                (self.finished / name).replace(self.output / name)
        self.discard()

    def discard(self) -> None:
        self._clear()
        shutil.rmtree(self.folder)

    def _clear(self) -> None:
        # Whatever is left without its settings is never resumed.
        self._settings.unlink(missing_ok=True)
        for path in self.folder.iterdir():
            if path.is_dir():
                shutil.rmtree(path)
            elif path.name != "lock":
                path.unlink()
