"""Text from models and files reaches a terminal as text."""

import io
import json
import logging
import os
import shutil
import subprocess
import sys
import unicodedata
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

from forerun.cli.main import main
from forerun.utils.log import logger, printable
from support.architectures import edit_json

STEERING = "\x1b]0;\x07\x9b\u202e[blink]"
SPELLED = r"\x1b]0;\x07\x9b\u202e[blink]"
_REORDERING = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}


def steers(character):
    is_control = unicodedata.category(character) in ("Cc", "Cs") and character not in "\t\n"
    return is_control or unicodedata.bidirectional(character) in _REORDERING


def test_exactly_the_characters_that_steer_are_spelled_out():
    characters = list(map(chr, range(0x20000)))
    assert [c for c in characters if printable(c) != c] == list(filter(steers, characters))
    assert printable(STEERING) == SPELLED


def test_a_program_with_its_own_log_handlers_gets_the_spelled_text(caplog):
    with caplog.at_level(logging.INFO):
        logger.info("Tensor %s.", STEERING)
    assert caplog.messages == [f"Tensor {SPELLED}."]


@pytest.mark.parametrize(
    "words",
    [
        "generate MODEL --prompt red --max-tokens 2",
        "generate MODEL --input FILE",
        "chat MODEL --max-tokens 2",
        "index MODEL FILE --output MODEL/store",
        "serve MODEL --config FILE",
        "doctor MODEL --prompts FILE",
        "train MODEL --data FILE --output MODEL/heads",
        "bench latency MODEL --input-len 4 --output-len 2 --num-iters 1",
    ],
)
def test_no_command_passes_control_codes_on(words, tiny, tmp_path, capfd, monkeypatch):
    model = shutil.copytree(tiny, tmp_path / STEERING)
    tensors = load_file(model / "model.safetensors")
    save_file(tensors | {STEERING: tensors["model.norm.weight"]}, model / "model.safetensors")
    file = tmp_path / f"{STEERING}.json"
    file.write_text(json.dumps({STEERING: STEERING}))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"red\n")))
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    main([word.replace("MODEL", str(model)).replace("FILE", str(file)) for word in words.split()])
    shown = "".join(capfd.readouterr())
    assert SPELLED in shown and not any(map(steers, shown))


def test_the_warnings_of_transformers_are_spelled_out_too(tiny, tmp_path):
    model = json.loads(Path(tiny, "tokenizer.json").read_text())["model"]
    (tmp_path / "vocab.json").write_text(json.dumps(model["vocab"]))
    (tmp_path / "merges.txt").write_text("\n".join(map(" ".join, model["merges"])))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    edit_json(Path(shutil.copy(Path(tiny, "config.json"), tmp_path)), model_type=STEERING)
    words = ["index", tmp_path, tmp_path / "merges.txt", "--output", tmp_path / "store"]
    done = subprocess.run([sys.executable, "-m", "forerun", *words], capture_output=True, text=True)
    assert SPELLED in done.stderr and not any(map(steers, done.stderr))


def test_a_report_prints_where_the_encoding_lacks_a_character(tiny, tmp_path):
    words = ["bench", "latency", shutil.copytree(tiny, tmp_path / "ü"), "--num-iters=1"]
    done = subprocess.run(
        [sys.executable, "-m", "forerun", *words, "--input-len=4", "--output-len=2"],
        capture_output=True,
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
    )
    assert done.returncode == 0, done.stderr
    assert f"{tmp_path}/?".encode() in done.stdout
