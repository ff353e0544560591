"""`--prompt` beside standard input."""

import json
import os
import subprocess
import sys

import pytest

from forerun.cli import piped_text
from forerun.cli.main import main


@pytest.fixture
def prompt_with(tiny, monkeypatch, capsys):
    def prompt_with(stdin):
        monkeypatch.setattr(sys, "stdin", stdin)
        monkeypatch.setattr(piped_text, "_PARENT_SECONDS", 0)
        words = ["generate", tiny, "--prompt", "Summarise:", "--max-tokens", "1", "--output", "-"]
        assert main(words) == 0
        return json.loads(capsys.readouterr().out)["prompt"]

    return prompt_with


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_slow_command_is_waited_for(prompt_with):
    words = ["sh", "-c", "sleep 1; echo TEXT"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as producer:
        assert prompt_with(producer.stdout) == "Summarise:\n\nTEXT"


def test_a_parents_pipe_is_read_only_if_it_holds_something(prompt_with, caplog):
    reading, writing = os.pipe()
    with open(reading) as pipe:
        assert prompt_with(pipe) == "Summarise:" and "only --prompt is used" in caplog.text
        os.write(writing, b"TEXT\r\n")
        os.close(writing)
        assert prompt_with(pipe) == "Summarise:\n\nTEXT"


def test_a_file_is_read_unless_a_loop_is_reading_it(prompt_with, tmp_path):
    (tmp_path / "text").write_text("one\ntwo\n")
    with open(tmp_path / "text") as file:
        assert prompt_with(file) == "Summarise:\n\none\ntwo"
        file.buffer.seek(4)
        assert prompt_with(file) == "Summarise:" and file.read() == "two\n"
    with open(os.open(os.devnull, os.O_WRONLY)) as as_nohup_leaves_it:
        assert prompt_with(as_nohup_leaves_it) == "Summarise:"
