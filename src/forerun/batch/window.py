"""The rows that are in the engine at one time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from forerun.batch.row_format import Line, RowFormat
from forerun.engine.engine import Engine
from forerun.engine.request import Request
from forerun.errors import EngineError, ForerunError, first_line
from forerun.outputs import RequestOutput
from forerun.server.protocols.call import Call
from forerun.server.protocols.served_model import ServedModel
from forerun.utils.log import logger
from forerun.utils.records import Record


class FinishedRow(NamedTuple):
    """An input row's output line, with the engine's outputs or the reason why it failed."""

    row: int  # its index in the input
    line: Line
    outputs: list[RequestOutput]
    failure: str | None = None


@dataclass(eq=False)
class _RunningRow:
    index: int
    record: Record
    call: Call
    requests: list[Request]
    unfinished: set[Request]


class RowWindow:
    """Feeds rows to the engine until it has `max_num_seqs` sequences. A row fails alone."""

    def __init__(self, engine: Engine, model: ServedModel, form: RowFormat) -> None:
        self._engine = engine
        self._model = model
        self._form = form
        self._rows: dict[Request, _RunningRow] = {}
        self._sequences = 0

    def run(
        self, records: Iterator[tuple[int, Record]], stopped: Callable[[], bool]
    ) -> Iterator[FinishedRow]:
        """Yields each row right after the step that ends it, before any other work."""
        has_more = True
        while (has_more or self._rows) and not stopped():
            if not has_more or self._sequences >= self._engine.config.max_num_seqs:
                yield from self._step()
            elif (entry := next(records, None)) is None:
                has_more = False
            elif refused := self._admit(*entry):
                yield refused

    def _admit(self, index: int, record: Record) -> FinishedRow | None:
        if record.fault:
            return self._failed(index, record, record.fault)
        try:
            call = self._form.decode(self._model, record.value)
            requests = call.requests()
        except Exception as error:
            return self._failed(index, record, error)
        row = _RunningRow(index, record, call, requests, set(requests))
        for request in requests:
            self._rows[request] = row
            self._engine.add(request)
        self._sequences += call.sequences
        return None

    def _step(self) -> Iterator[FinishedRow]:
        try:
            changed = self._engine.step()
        except EngineError:
            raise
        except Exception as error:
            logger.warning("A step failed (%s); its rows run again.", first_line(error))
            self._engine.recover(error)
            changed = list(self._rows)
        for request in changed:
            if request.finished and (row := self._rows.get(request)):
                row.unfinished.discard(request)
                if request.error or not row.unfinished:
                    yield self._close(row, request.error)

    def _close(self, row: _RunningRow, error: Exception | None) -> FinishedRow:
        for request in row.requests:
            del self._rows[request]
            self._engine.abort(request)
        self._sequences -= row.call.sequences
        if error:
            return self._failed(row.index, row.record, error)
        try:
            outputs = [request.output() for request in row.requests]
            line = self._form.answer(row.record.value, row.call, outputs)
        except Exception as error:
            return self._failed(row.index, row.record, error)
        return FinishedRow(row.index, line, outputs)

    def _failed(self, index: int, record: Record, error: Exception) -> FinishedRow:
        if isinstance(error, EngineError):
            raise error
        message = str(error)
        if not isinstance(error, ForerunError):
            message = f"The row failed ({type(error).__name__}: {first_line(error)})."
        if record.place and not record.fault:  # which names its place itself
            message = f"{record.place}: {message}"
        return FinishedRow(index, self._form.failure(record, error, message), [], message)
