"""Installs the project as users do, without PyTorch, and works with it from another folder.

Each install compiles the C++, so `make package-check` runs this file and `make test` does not.
"""

import json
import os
import platform
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import sentencepiece
import torch
from packaging.requirements import Requirement
from uv import find_uv_bin

from support.gguf_files import write_gguf
from support.models import CYCLE, SMOL, write_llama
from support.servers import serve_process

tomllib = pytest.importorskip("tomllib")

ROOT = Path(__file__).parents[2]
MAIN_JOB = Path(__file__).with_name("main_job.py")
UV = find_uv_bin()
# Versions, which uv finds or downloads, or the paths of interpreters.
OLDEST_PYTHON = os.environ.get("OLDEST_PYTHON", "3.10")
NEWEST_PYTHON = os.environ.get("NEWEST_PYTHON", "3.15")

needs_qemu = pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"),
    reason="needs qemu-user on x86-64",
)


def run(*words, status=0, **variables):
    done = subprocess.run(
        list(map(str, words)), capture_output=True, text=True, env=os.environ | variables
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def new_python(factory, version=sys.executable):
    folder = factory.mktemp("environment")
    run(UV, "venv", "--python", version, folder)
    return folder / "bin/python"


@pytest.fixture(scope="module", autouse=True)
def elsewhere(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("elsewhere"))
        patch.delenv("PYTHONPATH", raising=False)
        yield


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    run(UV, "build", "--sdist", "--out-dir", folder, ROOT)
    return next(folder.glob("*.tar.gz"))


def unpacked(sdist, folder):
    with tarfile.open(sdist) as archive:
        archive.extractall(folder, filter="data")
    return next(folder.iterdir())


def build_wheel(source, python, *options):
    run(UV, "build", "--wheel", "--python", python, "-Cbuild-dir=build", *options, source)
    return next(source.glob("dist/*.whl"))


@pytest.fixture(scope="module")
def source(tmp_path_factory, sdist):
    return unpacked(sdist, tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="module")
def wheel(tmp_path_factory, source):
    python = new_python(tmp_path_factory)
    run(UV, "pip", "install", "--python", python, build_wheel(source, python))
    return python


@pytest.fixture(scope="module")
def git(tmp_path_factory):
    """The last commit, with pip itself."""
    python = new_python(tmp_path_factory)
    pip = [sys.executable, "-m", "pip", "--python", python]
    run(*pip, "install", "--no-compile", f"git+{ROOT.as_uri()}")
    return python


@pytest.fixture(scope="module")
def oldest(tmp_path_factory, sdist):
    """Every lower bound, those of the build's tools too."""
    python = new_python(tmp_path_factory, OLDEST_PYTHON)
    source = unpacked(sdist, tmp_path_factory.mktemp("source"))
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    pins = []
    for line in settings["build-system"]["requires"] + settings["project"]["dependencies"]:
        assert ">=" in str(Requirement(line).specifier), f"{line} has no lower bound"
        pins.append(line.replace(">=", "=="))
    constraints = tmp_path_factory.mktemp("pins") / "pins.txt"
    constraints.write_text("\n".join(pins))
    built = build_wheel(source, python, "--build-constraints", constraints)
    run(UV, "pip", "install", "--python", python, "--constraints", constraints, built)
    return python


@pytest.fixture(scope="module")
def newest(tmp_path_factory, sdist):
    python = new_python(tmp_path_factory, NEWEST_PYTHON)
    source = unpacked(sdist, tmp_path_factory.mktemp("source"))
    run(UV, "pip", "install", "--python", python, build_wheel(source, python))
    return python


@pytest.fixture(scope="module", params=["wheel", "git", "oldest", "newest"])
def python(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    """A bfloat16 model with only a tokenizer.model."""
    folder = Path(write_llama(tmp_path_factory.mktemp("pieces"), dtype=torch.bfloat16))
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([CYCLE] * 9),
        model_prefix=folder / "tokenizer",
        model_type="bpe",
        vocab_size=300,
        byte_fallback=True,
        minloglevel=2,
    )
    return folder


def test_the_main_job_gives_what_it_gives_here(python, tiny, near, pieces, tmp_path):
    (tmp_path / "notes.txt").write_text(CYCLE)
    command = python.with_name("forerun")
    run(command, "index", tiny, tmp_path / "notes.txt", "--output", tmp_path / "store")
    files = tiny, near, tmp_path / "store", write_gguf(tiny, tmp_path / "tiny.gguf"), pieces
    there = json.loads(run(python, MAIN_JOB, *files).stdout)
    assert there == json.loads(run(sys.executable, MAIN_JOB, *files).stdout)
    assert there["drafted"] == there["plain"]


def test_the_command_downloads_a_model_and_answers(python):
    words = ["generate", SMOL, "--prompt", "Hi there", "--temperature", "0", "--threads", "1"]
    assert run(python.with_name("forerun"), *words).stdout.startswith("Hello!")


def test_the_server_answers(python, tiny, near, tmp_path):
    (tmp_path / "serve.yaml").write_text(f"speculative-model: {near}\nnum-speculative-tokens: 3")
    with serve_process(tiny, "--config", tmp_path / "serve.yaml", python=python) as server:
        ask = {"model": tiny, "messages": [{"role": "user", "content": CYCLE}], "temperature": 0}
        create = server.client().chat.completions.create
        chunks = create(**ask, max_tokens=16, stream=True)
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert text == create(**ask, max_tokens=16).choices[0].message.content
        assert server.metric("spec_decode_num_accepted_tokens_total") > 0
        assert server.http.post("/v1/completions", json={"prompt": {}}).status_code == 400
        for page in ("/", "/playground.js", "/openapi.json"):
            assert server.http.get(page).status_code == 200


def test_types_are_shipped_and_extras_are_named(python, tiny, tmp_path):
    package = next(python.parents[1].glob("lib/*/site-packages/forerun"))
    assert (package / "py.typed").exists() and (package / "_native.pyi").exists()
    for extra, words in [
        ("torch", ["generate", tiny, "--prompt", "red", "--backend", "torch"]),
        ("torch", ["generate", tiny, "--prompt", "red", "--tensor-parallel-size", "2"]),
        ("torch", ["train", tiny, "--output", tmp_path / "heads"]),
        ("ray", ["serve", tiny, "--port", "0", "--data-parallel-size", "2"]),
        ("plot", ["bench", "rows", tiny, "--plot", tmp_path / "plot.png"]),
    ]:
        message = run(python.with_name("forerun"), *words, status=1).stderr
        assert f"run `{python} -m pip install " in message and f"[{extra}]" in message
        assert "Traceback" not in message


@needs_qemu
@pytest.mark.parametrize(
    ("install", "processor", "isa"),
    [
        ("wheel", "Nehalem", "portable"),  # the oldest that numpy's current builds run on
        ("wheel", "Haswell", "avx2"),
        ("oldest", "qemu64", "portable"),  # no SSSE3, SSE4 or POPCNT
    ],
)
def test_old_processors(request, tiny, install, processor, isa):
    python = request.getfixturevalue(install)
    words = ["-m", "forerun", "generate", tiny, "--prompt", "red", "--max-tokens", "8"]
    words += ["--temperature", "0", "--dtype", "float32", "--speculative-model", "[self]"]
    words += ["--num-speculative-tokens", "2", "--threads", "1"]
    emulated = run("qemu-x86_64", "-cpu", processor, python, *words)
    assert f"native ({isa}," in emulated.stderr
    assert emulated.stdout == run(python, *words).stdout


@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads the objects of x86-64")
@pytest.mark.parametrize("kernels", ["avx2", "avx512"])
def test_the_wheel_shares_no_code_that_was_compiled_for_avx(wheel, source, kernels):
    """The linker keeps any one copy of an inline function, and every processor would run it."""
    (compiled,) = source.glob(f"build/**/{kernels}/kernels.cpp.o")
    symbols = run("nm", "--extern-only", "--defined-only", compiled).stdout.splitlines()
    assert symbols and all(symbol.endswith("_kernelsE") for symbol in symbols), symbols


def test_a_wheel_without_a_compiler_says_how_to_get_one(sdist, tmp_path):
    source = unpacked(sdist, tmp_path)
    failed = run(UV, "build", "--wheel", source, status=1, CXX=str(tmp_path / "missing"))
    assert "apt-get install g++" in failed.stdout + failed.stderr
