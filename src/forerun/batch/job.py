"""Runs a batch job, or the part of it that earlier runs left."""

import json
import signal
import threading
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.batch.job_settings import job_settings
from forerun.batch.output_file import OutputFile, open_output_file
from forerun.batch.output_stream import OutputStream, is_stream, open_stream
from forerun.batch.row_format import RowFormat
from forerun.batch.window import RowWindow
from forerun.config.engine import EngineConfig
from forerun.engine.engine import Engine
from forerun.engine.loader import load_engine, open_target
from forerun.errors import EngineError, ForerunError
from forerun.outputs import RequestOutput
from forerun.server.protocols.served_model import ServedModel
from forerun.utils.log import logger
from forerun.utils.progress import progress_bar
from forerun.utils.records import Record

_MOST_FAILURES_LOGGED = 10


class JobResult(NamedTuple):
    """The counts of a finished job, and the engine that ran it."""

    rows: int
    failures: int
    engine: Engine | None  # loaded only if a row was missing


@dataclass
class BatchJob:
    """One run over an input. `options` are those outside `config` that decide the answers."""

    records: Iterable[Record]  # gone through twice
    input_name: str
    form: RowFormat
    output: Path | None  # None is standard output
    config: EngineConfig
    served_model: Callable[[Engine], ServedModel]
    options: dict[str, Any]
    force: bool = False

    def run(self, on_output: Callable[[RequestOutput], None]) -> JobResult:
        keys = self._read_keys()
        if self.output and not is_stream(self.output):
            with open_output_file(self.output) as file:
                return self._fill(file, keys, on_output)
        engine = load_engine(self.config)
        window = RowWindow(engine, self.served_model(engine), self.form)
        with open_stream(self.output, len(keys)) as stream:
            failures = self._answer(window, keys, np.zeros(len(keys), bool), stream, on_output)
        return JobResult(len(keys), failures, engine)

    def _read_keys(self) -> NDArray[np.uint64]:
        """Each input row's key.

        A file without one readable row is refused before a model is loaded.
        """
        keys, first_fault, is_readable = array("Q"), None, False
        for record in self.records:
            keys.append(self.form.key_of_row(record.value))
            first_fault = first_fault or record.fault
            is_readable |= not record.fault
        if not is_readable:
            raise first_fault or ForerunError(f"{self.input_name} holds no rows; write one a line.")
        return np.asarray(keys)

    def _fill(
        self, file: OutputFile, keys: NDArray[np.uint64], on_output: Callable[[RequestOutput], None]
    ) -> JobResult:
        """Answers the rows that the output file lacks.

        The file is left as it is until the model has loaded.
        """
        target = open_target(self.config)
        settings = job_settings(target, self.options)
        file.survey(keys, self.form, settings, self.force)
        done = file.done
        if done.any():
            logger.info("%s already answers %d of %d rows.", file.name, done.sum(), len(done))
        engine = None if done.all() else load_engine(self.config, target)
        window = engine and RowWindow(engine, self.served_model(engine), self.form)
        try:
            file.start(settings)
            failures = self._answer(window, keys, done, file, on_output) if window else 0
            file.finish()
        except (KeyboardInterrupt, SystemExit):
            logger.warning("Stopped. %s", _how_to_go_on(file))
            raise
        except (ForerunError, EngineError) as error:
            raise ForerunError(f"{error} {_how_to_go_on(file)}") from None
        return JobResult(len(keys), failures, engine)

    def _answer(
        self,
        window: RowWindow,
        keys: NDArray[np.uint64],
        done: NDArray[np.bool_],
        output: OutputFile | OutputStream,
        on_output: Callable[[RequestOutput], None],
    ) -> int:
        """Runs and writes the rows that are not `done`. Returns the count of those that failed."""
        shown, rows, failures = not output.is_terminal, len(keys), 0
        with (
            _deferred_signals() as stopped,
            progress_bar("Rows", rows, shown, int(done.sum()), logs=True) as advance,
        ):
            for row, line, outputs, failure in window.run(self._missing(keys, done), stopped):
                output.add(row, json.dumps(line).encode() + b"\n")
                advance(1)
                for each in outputs:
                    on_output(each)
                failures += bool(failure)
                if failure and failures <= _MOST_FAILURES_LOGGED:
                    logger.warning("%s", failure)
        return failures

    def _missing(
        self, keys: NDArray[np.uint64], done: NDArray[np.bool_]
    ) -> Iterator[tuple[int, Record]]:
        """Yields each unanswered row with its index.

        Rows that were appended to the input since the keys were read wait for the next run.
        """
        records = iter(self.records)
        for row, key in enumerate(keys):
            record = next(records, None)
            if record is None or self.form.key_of_row(record.value) != int(key):
                raise ForerunError(f"{self.input_name} changed while the job was reading it.")
            if not done[row]:
                yield row, record


def _how_to_go_on(file: OutputFile) -> str:
    return (
        f"{file.name} holds {file.done.sum():,} of {len(file.done):,} rows, and the same command "
        "goes on from there."
    )


@contextmanager
def _deferred_signals() -> Iterator[Callable[[], bool]]:
    """Lets the step in progress end, and its rows be written, before Ctrl-C or SIGTERM takes
    effect. A second signal acts at once. Yields a function that says whether one has come."""
    received: list[int] = []

    def stop() -> None:
        raise KeyboardInterrupt if received[0] == signal.SIGINT else SystemExit(128 + received[0])

    def note(number: int, frame: object) -> None:
        received.append(number)
        if len(received) > 1:
            stop()

    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM):
            is_heeded = signal.getsignal(number) != signal.SIG_IGN
            if is_heeded and threading.current_thread() is threading.main_thread():
                stack.callback(signal.signal, number, signal.signal(number, note))
        yield lambda: bool(received)
    if received:
        stop()
