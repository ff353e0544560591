"""A model's files are deleted, replaced or written over while it loads or runs."""

import os
import pickle
import shutil
import socket
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from forerun.backends.backend import Precision
from forerun.backends.native.backend import NativeBackend
from forerun.checkpoints.repository import Repository
from forerun.errors import ModelError
from forerun.models.source import ModelSource
from forerun.utils.pinned_file import PinnedFile, reading_once
from support.architectures import write_model
from support.gguf_files import write_gguf
from support.logits import our_logits
from support.runs import plain, random_prompt

TOKENS = random_prompt(8)["prompt_token_ids"]


@pytest.fixture(scope="module")
def per_layer(tmp_path_factory):
    """Its per-layer embeddings stay in its file."""
    return write_model(tmp_path_factory.mktemp("gemma"), "gemma4_text")


@pytest.fixture
def running(per_layer, tmp_path):
    folder = shutil.copytree(per_layer, tmp_path / "model")
    llm = plain(str(folder))
    return llm, our_logits(llm, TOKENS, 8), folder / "model.safetensors"


def test_a_table_outlives_the_replacing_of_its_file(running):
    llm, before, path = running
    path.with_name("new").write_bytes(b"other")
    path.with_name("new").replace(path)
    np.testing.assert_array_equal(our_logits(llm, TOKENS, 8), before)


@pytest.mark.parametrize("size", [0, None])
def test_a_table_that_is_written_over_gives_an_error(running, size):
    llm, _, path = running
    path.write_bytes(bytes(path.stat().st_size)[:size])
    with pytest.raises(ModelError, match=f"{path} was written over"):
        our_logits(llm, TOKENS, 8)


@pytest.mark.parametrize("kind", ["safetensors", "pickle", "gguf"])
def test_a_file_that_is_cut_short_during_the_load_gives_an_error(tmp_path, kind):
    model = write_model(tmp_path, "llama", intermediate_size=128)
    path = tmp_path / "model.safetensors"
    if kind == "gguf":
        path = Path(model := write_gguf(model, tmp_path / "a.gguf", "Q8_0"))
    elif kind == "pickle":
        torch.save(load_file(path), tmp_path / "pytorch_model.bin")
        path.unlink()
        path = tmp_path / "pytorch_model.bin"
    matrices = ModelSource(Repository(model))._opened[1].matrices
    with pytest.raises(ModelError, match=f"{path} was written over"):
        NativeBackend(1).load(matrices, Precision(), lambda _: os.truncate(path, 0), "origin")


def test_a_file_replaced_during_the_load_is_not_cached_as_the_new_one(tmp_path):
    old, new = (
        write_gguf(
            write_model(tmp_path / name, "llama", seed=seed, intermediate_size=128),
            tmp_path / f"{name}.gguf",
            "Q8_0",
        )
        for seed, name in enumerate(["old", "new"])
    )
    expected = our_logits(plain(new), TOKENS, 8)
    source = ModelSource(Repository(old))
    os.replace(new, old)
    source.load(NativeBackend(1), source.precision("auto", None))
    np.testing.assert_array_equal(our_logits(plain(old), TOKENS, 8), expected)


def test_a_rank_on_another_machine_reads_its_own_copy(tmp_path, monkeypatch):
    (tmp_path / "a").write_bytes(b"weights")
    sent = pickle.dumps(PinnedFile(tmp_path / "a"))
    os.utime(tmp_path / "a", (1, 1))
    with pytest.raises(ModelError, match="written over"):
        pickle.loads(sent).read(0, 7)
    monkeypatch.setattr(socket, "gethostname", lambda: "another")
    assert pickle.loads(sent).read(0, 7).tobytes() == b"weights"


def test_pages_are_dropped_once_a_step_has_not_read_them(tmp_path, monkeypatch):
    (tmp_path / "a").write_bytes(bytes(range(100)))
    file, dropped = PinnedFile(tmp_path / "a"), []
    monkeypatch.setattr(os, "posix_fadvise", lambda _, start, *rest: dropped.append(start), False)
    assert file.read_rows(10, 2, [3, 4, 0]).tolist() == [[16, 17], [18, 19], [10, 11]]
    with reading_once() as end_step:
        for start, expected in [(0, []), (0, []), (20, [0])]:
            file.read(start, 10)
            end_step()
            assert dropped == expected
    assert dropped == [0, 20]
