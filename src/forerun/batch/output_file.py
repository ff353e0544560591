"""A job's output file, which a later run of the same job goes on with.

Lines are appended as their rows finish, and put in input order at the end. Beside OUTPUT lies
OUTPUT.job, which a run locks. Format version 1 is one JSON object:
    format_version   1
    settings         all that decides the answers besides the rows: the model and the options
"""

import json
import os
import shutil
import time
from array import array
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from forerun.batch.output_stream import append_line
from forerun.batch.row_format import RowFormat
from forerun.errors import ForerunError
from forerun.utils.atomic import atomic_write, is_at, locked

FORMAT_VERSION = 1
# A kill loses nothing that was written. A power cut loses what was written since the last sync.
_SYNC_SECONDS = 5.0


class _OtherJobError(Exception):
    """The file holds what this job did not write. The message completes "The file ..."."""


class OutputFile:
    """A job's resumable output file.

    Call `survey`, which changes nothing; then `start`, `add` for each missing row, `finish`.
    """

    is_terminal = False

    def __init__(self, path: Path, name: str, job_file: IO[bytes], stack: ExitStack) -> None:
        self.name = name
        self._path = path
        self._job_file = job_file
        self._stack = stack
        self._file: IO[bytes]  # once started
        self._offsets = np.zeros(0, np.int64)  # of each row's line, or -1
        self._kept_end = 0  # of the last line that is kept
        self._is_tidy = True  # whether all lines before that end are kept, and whole
        self._synced = time.monotonic()

    @property
    def done(self) -> NDArray[np.bool_]:
        return self._offsets >= 0

    def survey(
        self, keys: NDArray[np.uint64], form: RowFormat, settings: dict[str, Any], force: bool
    ) -> None:
        """Finds the rows that are answered. Those that failed count as missing."""
        self._offsets = np.full(len(keys), -1)
        if not self._path.exists() or not self._path.stat().st_size:
            return
        try:
            stored = self._stored_settings()
            line_keys, line_offsets, failures = self._read_lines(form)
            changed = [name for name in settings | stored if settings.get(name) != stored.get(name)]
            if changed and len(line_keys):
                raise _OtherJobError(f"was made with another setting of {', '.join(changed)}")
            self._offsets[_rows_of(line_keys, keys)] = line_offsets
        except _OtherJobError as reason:
            if not force:
                raise ForerunError(
                    f"{self.name} {reason}; choose another output, or add --force to replace it."
                ) from None
        else:
            # An unfinished job goes on even so: --force may be part of "the same command".
            if not (force and len(line_keys) + failures == len(keys) and self._is_ordered()):
                return
        self._offsets[:] = -1
        self._kept_end, self._is_tidy = 0, True

    def start(self, settings: dict[str, Any]) -> None:
        """Opens the file for appending, and removes the lines that `survey` did not keep.

        The settings change only while the file is empty.
        """
        self._open()
        self._path.with_name(f"{self._path.name}.partial").unlink(missing_ok=True)
        if not self._is_tidy:
            self._rewrite()
        elif self._file.seek(0, os.SEEK_END) != self._kept_end:
            self._file.truncate(self._kept_end)
        if not self._kept_end:
            os.fsync(self._file.fileno())
            job = {"format_version": FORMAT_VERSION, "settings": settings}
            self._job_file.truncate(0)
            append_line(self._job_file, json.dumps(job).encode() + b"\n", f"{self.name}.job")
            os.fsync(self._job_file.fileno())

    def add(self, row: int, line: bytes) -> None:
        offset = self._file.seek(0, os.SEEK_END)
        append_line(self._file, line, self.name)
        self._offsets[row] = offset
        if time.monotonic() - self._synced > _SYNC_SECONDS:
            self._sync()

    def finish(self) -> None:
        if self._is_ordered() and is_at(self._file, self._path):
            self._sync()
        else:
            self._rewrite()

    def _open(self) -> None:
        self._file = self._stack.enter_context(self._path.open("a+b", buffering=0))

    def _sync(self) -> None:
        try:
            os.fsync(self._file.fileno())
        except OSError as error:
            raise ForerunError(f"Cannot write to {self.name} ({error.strerror}).") from None
        self._synced = time.monotonic()

    def _is_ordered(self) -> bool:
        offsets = self._offsets[self.done]
        return bool(np.all(offsets[1:] > offsets[:-1]))

    def _stored_settings(self) -> dict[str, Any]:
        self._job_file.seek(0)
        try:
            job = json.loads(self._job_file.read())
            if job["format_version"] != FORMAT_VERSION:
                raise _OtherJobError("was begun by a later version of forerun")
            return dict(job["settings"])
        except (ValueError, KeyError, TypeError):
            raise _OtherJobError("exists, and no .job file says that it is this job's") from None

    def _read_lines(self, form: RowFormat) -> tuple[NDArray[np.uint64], NDArray[np.int64], int]:
        """The keys and offsets of the answers, and the count of failures."""
        keys, offsets, failures, end = array("Q"), array("q"), 0, 0
        with self._path.open("rb") as file:
            for number, text in enumerate(file, 1):
                start, end = end, end + len(text)
                try:
                    line = json.loads(text)
                except (ValueError, RecursionError):
                    if _is_debris(text):
                        continue
                    line = None
                try:
                    if not isinstance(line, dict):
                        raise ValueError
                    key = form.key_of_line(line)
                except ValueError:
                    raise _OtherJobError(f"has a line, {number}, that is no answer") from None
                if key is None:
                    failures += 1
                    continue
                keys.append(key)
                offsets.append(start)
                self._is_tidy &= start == self._kept_end and text.endswith(b"\n")
                self._kept_end = end
        return np.asarray(keys), np.asarray(offsets), failures

    def _rewrite(self) -> None:
        """Replaces the file, in one step, by one that has the kept lines in input order."""
        try:
            with (
                atomic_write(self._path) as partial,
                partial.open("wb") as new,
                open(self._file.fileno(), "rb", closefd=False) as old,
            ):
                os.fchmod(new.fileno(), os.fstat(old.fileno()).st_mode)
                for row in np.flatnonzero(self.done):
                    old.seek(self._offsets[row])
                    self._offsets[row] = new.tell()
                    new.write(old.readline().removesuffix(b"\n") + b"\n")
        except OSError as error:
            raise ForerunError(f"Cannot put {self.name} in order ({error.strerror}).") from None
        self._open()


@contextmanager
def open_output_file(given: Path) -> Iterator[OutputFile]:
    """Opens a job's output file, and holds the job's lock meanwhile.

    A link is followed, so that it stays a link.
    """
    path = given.resolve()
    job_path = path.with_name(f"{path.name}.job")
    with ExitStack() as stack:
        try:
            job_file = stack.enter_context(locked(job_path))
        except BlockingIOError:
            raise ForerunError(f"Another run is writing {given}; wait for it, or end it.") from None
        except OSError as error:
            raise ForerunError(f"Cannot write {job_path} ({error.strerror}).") from None
        try:
            if path.exists() and not job_path.stat().st_size:
                shutil.copymode(path, job_path)  # the options may be as private as the answers
            yield OutputFile(path, str(given), job_file, stack)
        finally:
            if is_at(job_file, job_path) and not job_path.stat().st_size:
                job_path.unlink()


def _is_debris(text: bytes) -> bool:
    """Whether this is a line that a kill cut short, that a power cut left unwritten, or that is
    blank."""
    is_cut = text.startswith(b"{") and not text.endswith(b"\n")
    return is_cut or b"\0" * 4 in text or text.isspace()


def _rows_of(line_keys: NDArray[np.uint64], row_keys: NDArray[np.uint64]) -> NDArray[np.intp]:
    """Each line's row. Among equal keys, the nth line belongs to the nth row."""
    by_row, by_line = np.argsort(row_keys, kind="stable"), np.argsort(line_keys, kind="stable")
    rows, lines = row_keys[by_row], line_keys[by_line]
    places = np.searchsorted(rows, lines) + np.arange(len(lines)) - np.searchsorted(lines, lines)
    if strays := np.count_nonzero(places >= np.searchsorted(rows, lines, "right")):
        raise _OtherJobError(f"answers rows that are not in this input ({strays:,} of them)")
    found = np.empty(len(lines), np.intp)
    found[by_line] = by_row[places]
    return found
