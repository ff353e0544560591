import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from forerun import LLM, ForerunError
from forerun.checkpoints.repository import Repository
from forerun.checkpoints.tokenizer import Tokenizer
from forerun.cli.main import main
from forerun.speculation.drafters.ngram.datastore import FILE_NAME, Datastore, write_datastore
from support.models import CYCLE, write_llama, write_tokenizer
from support.runs import answer, essence, greedy, plain, use_free_rows

VERSION_1 = Path(__file__).parent / "datastore_v1"


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer(Repository(tiny))


@pytest.fixture
def store(tiny, tmp_path):
    (tmp_path / "notes.txt").write_text(CYCLE)
    assert (
        main(["index", tiny, str(tmp_path / "notes.txt"), "--output", str(tmp_path / "store")]) == 0
    )
    return tmp_path / "store"


TOKENS = st.lists(st.sampled_from([1, 2, 256, 257]), min_size=1, max_size=12)


@settings(deadline=None, derandomize=True)
@given(documents=st.lists(TOKENS, min_size=1, max_size=4), query=TOKENS)
def test_the_longest_match_is_the_one_that_a_plain_search_finds(
    tokenizer, tmp_path_factory, documents, query
):
    folder = tmp_path_factory.mktemp("store")
    write_datastore(folder, map(np.array, documents), tokenizer)
    datastore = Datastore(folder, tokenizer)
    length, ranks = datastore.longest_match(query)

    def continuations(count):
        ends = ((text, end) for text in documents for end in range(count, len(text) + 1))
        return [
            text[end : end + 3] for text, end in ends if text[end - count : end] == query[-count:]
        ]

    assert length == max((n for n in range(1, len(query) + 1) if continuations(n)), default=0)
    if length:
        found = [datastore.following(rank, length, 3) for rank in ranks]
        assert sorted(found) == sorted(continuations(length))


@pytest.mark.parametrize("length", [None, 4])
def test_an_indexed_answer_is_drafted(tiny, tokenizer, tmp_path, length):
    expected = answer(plain(tiny), CYCLE, greedy())
    write_datastore(tmp_path, [np.array(expected.token_ids)], tokenizer)
    llm = LLM(tiny, datastore=tmp_path, num_speculative_tokens=length, default_drafters=False)
    completion = answer(use_free_rows(llm), CYCLE, greedy())
    assert essence(completion) == essence(expected)
    assert completion.spec_decode_metrics.accepted_tokens_by_drafter["datastore"] >= 20


def test_format_version_1_still_opens():
    """The file in this folder must never be regenerated: users hold files like it."""
    datastore = Datastore(VERSION_1, Tokenizer(Repository(str(VERSION_1))))
    length, [rank] = datastore.longest_match([3, 0, 1])
    assert (length, datastore.following(rank, length, 9)) == (2, [2, 3])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them_give_the_same_datastore(tiny, tmp_path, caplog, encoding):
    for name, data in [("clean", "é\nfox\n".encode()), ("saved", "é\r\nfox\r\n".encode(encoding))]:
        (tmp_path / name / ".git").mkdir(parents=True)
        (tmp_path / name / "a.txt").write_bytes(data)
    (tmp_path / "saved/.git/config").write_text("hidden")
    (tmp_path / "saved/photo.png").write_bytes(b"\x89PNG\0")
    for name in ("clean", "saved"):
        main(["index", tiny, str(tmp_path / name), "--output", str(tmp_path / f"{name}.store")])
    clean, saved = (
        safetensors.numpy.load_file(tmp_path / f"{name}.store" / FILE_NAME)["tokens"]
        for name in ("clean", "saved")
    )
    assert np.array_equal(clean, saved)
    assert "photo.png" in caplog.text


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[-9] ^= 1
    path.write_bytes(data)


def rewrite_version(path):
    path.write_bytes(path.read_bytes().replace(b'"format_version":"1"', b'"format_version":"9"'))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (flip_a_byte, "is damaged"),
        (lambda path: os.truncate(path, 300), "is damaged"),
        (lambda path: os.truncate(path, 0), "is damaged"),
        (rewrite_version, "has format 9"),
        (lambda path: shutil.rmtree(path.parent), "no datastore"),
    ],
)
def test_a_damaged_datastore_is_refused_by_name(tiny, store, damage, message):
    damage(store / FILE_NAME)
    with pytest.raises(ForerunError, match=message) as caught:
        LLM(tiny, datastore=store)
    assert str(store) in str(caught.value)


def test_a_datastore_for_another_tokenizer_is_refused(tiny, store, tmp_path):
    other = write_llama(tmp_path / "other")
    write_tokenizer(tmp_path / "other", "sphinx of black quartz judge my vow " * 9)
    with pytest.raises(ForerunError, match=f"built for the tokenizer of {tiny}, not of {other}"):
        LLM(other, datastore=store)


def test_an_interrupted_index_leaves_the_old_one_whole(tiny, store, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    before = (store / FILE_NAME).read_bytes()
    monkeypatch.setattr(os, "fsync", interrupt)
    assert main(["index", tiny, __file__, "--output", str(store)]) == 130
    assert [path.read_bytes() for path in store.iterdir()] == [before]


def test_the_next_index_clears_what_a_killed_one_left(tiny, store):
    words = ["index", tiny, __file__, "--output", str(store)]
    # The system ends the process in the middle of its write.
    program = """if True:
        import resource, signal, sys
        from forerun.cli.main import main
        sys.dont_write_bytecode = True
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        main(sys.argv[1:])"""
    killed = subprocess.run([sys.executable, "-c", program, *words], capture_output=True)
    assert killed.returncode == -signal.SIGXFSZ and len(os.listdir(store)) == 2
    assert main(words) == 0
    assert os.listdir(store) == [FILE_NAME]


def test_a_datastore_in_use_outlives_a_copy_over_its_file(tokenizer, tmp_path):
    write_datastore(tmp_path / "large", [np.array([1] * 9000 + [7, 8, 9])], tokenizer)
    write_datastore(tmp_path / "small", [np.array([1, 2])], tokenizer)
    datastore = Datastore(tmp_path / "large", tokenizer)
    shutil.copyfile(tmp_path / "small" / FILE_NAME, tmp_path / "large" / FILE_NAME)
    length, [rank] = datastore.longest_match([1, 7])
    assert datastore.following(rank, length, 5) == [8, 9]
    assert os.listdir(tmp_path / "large") == [FILE_NAME]


def test_a_datastore_opens_from_a_folder_that_takes_no_copy(tokenizer, store, monkeypatch):
    def copyfile(source, copy, real=shutil.copyfile):
        if copy.parent == store:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(source, copy)

    monkeypatch.setattr(shutil, "copyfile", copyfile)
    assert Datastore(store, tokenizer).longest_match(tokenizer.encode(CYCLE)[:3])[0] == 3
    assert os.listdir(store) == [FILE_NAME]
