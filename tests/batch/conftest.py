import io
import json
import sys

import pytest

from forerun.cli.main import main
from forerun.engine.engine import Engine


class Job:
    """Runs a command on the files `input` and `output`, and counts the requests of the last run."""

    def __init__(self, model, folder, capsys):
        self.model, self._capsys = model, capsys
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.requests = []

    def write(self, rows):
        """Bytes are a line as it is."""
        lines = (row if isinstance(row, bytes) else json.dumps(row).encode() for row in rows)
        self.input.write_bytes(b"".join(line + b"\n" for line in lines))

    def words(self, *flags):
        files = ["--input", self.input, "--output", self.output]
        return ["generate", self.model, *files, "--max-tokens", 4, "--ignore-eos", *flags]

    def command(self, *words, status=0):
        self.requests.clear()
        returned = main(list(map(str, words)))
        self.printed = self._capsys.readouterr()
        assert returned == status, self.printed.err

    def run(self, *flags, status=0):
        self.command(*self.words(*flags), status=status)
        return self.lines()

    def refusal(self, *flags):
        """The message, after checking that the output was left alone."""
        before = self.output.read_bytes()
        self.command(*self.words(*flags), status=1)
        assert self.output.read_bytes() == before and not self.requests
        return self.printed.err

    def lines(self):
        return [json.loads(line) for line in self.output.read_bytes().splitlines()]


@pytest.fixture
def job(tiny, tmp_path, capsys, monkeypatch):
    job, add = Job(tiny, tmp_path, capsys), Engine.add
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO()))
    monkeypatch.setattr(
        Engine, "add", lambda engine, request: (job.requests.append(request), add(engine, request))
    )
    return job
