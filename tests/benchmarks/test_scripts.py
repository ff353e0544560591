"""Each script of benchmarks/ runs briefly, on tiny models. No test judges a speed."""

import importlib.util
import json
import re
import shutil
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import tokenizers
import torch

from forerun.backends.native.backend import NativeBackend
from forerun.bench.client import Remote
from forerun.sampling.sampler import Sampler
from support.models import CYCLE, VOCAB_SIZE, load_oracle, write_llama
from support.mtp import MtpOracle
from support.runs import answer, greedy, plain

SCRIPTS = Path(__file__).parents[2] / "benchmarks"
SMALL_SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
}


def load(name):
    spec = importlib.util.spec_from_file_location(name, SCRIPTS / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def run(monkeypatch, capsys):
    """run(script, *arguments, **globals_to_replace) gives what the script prints."""
    monkeypatch.setattr(NativeBackend, "bandwidth", lambda self: 2e10)  # a gigabyte each time
    for imported in ("server", "random_model"):
        monkeypatch.setitem(sys.modules, imported, load(imported))

    def run(name, *arguments, **replaced):
        module = load(name)
        for key, value in replaced.items():
            monkeypatch.setattr(module, key, value)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        capsys.readouterr()
        module.main()
        return capsys.readouterr().out

    threads = torch.get_num_threads()
    yield run
    torch.set_num_threads(threads)


def run_apart(name, *arguments):
    """What a script prints in a process of its own."""
    command = [sys.executable, SCRIPTS / f"{name}.py", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def figures(pattern, printed):
    """The numbers that stand where the pattern has #, in all its matches. There must be some."""
    found = re.findall(pattern.replace("#", r"(-?\d[\d.]*)"), printed)
    assert found, printed
    return [float(n) for match in found for n in ([match] if isinstance(match, str) else match)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its answers never end, and it has room for the scripts' prompts."""
    folder = write_llama(tmp_path_factory.mktemp("model"), max_position_embeddings=4096)
    weights = load_oracle(folder)
    weights.lm_head.weight.data[0] = 0
    weights.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(f"{CYCLE}the quick brown fox. " * 30)
    return path


@pytest.fixture(scope="module")
def remote(model):
    """One server for all tests, started as the scripts start theirs."""
    with load("server").serving(model, {"threads": 1}) as remote:
        yield remote


def test_every_script_is_run_here():
    """But for gpu.py, which test_gpu_check.py runs."""
    tested = set(re.findall(r'run(?:_apart)?\(\s*"(\w+)"', Path(__file__).read_text()))
    assert tested | {"gpu"} == {path.stem for path in SCRIPTS.glob("*.py")}


def test_against_transformers(run, model):
    flags = ["--model", model, "--drafter", model, "--dtype", "float32", "--max-tokens", 6]
    printed = run("against_transformers", *flags, QUESTIONS=["red green"])
    assert min(figures(r" # +#  1 of 1", printed)) > 0
    assert printed.count("1 of 1") == 4


def test_compile_kernels(monkeypatch, tmp_path):
    pytest.importorskip("triton", reason="Triton is only for Linux")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    registers = figures(r"\w +\d+ +# +\d+\n", run_apart("compile_kernels", "80"))
    assert len(registers) > 10 and 0 < min(registers) <= max(registers) <= 255


def test_the_compiled_products_group_alike_and_expand_in_six_instructions(monkeypatch):
    """On Hopper, as read from the machine code. The script fails if they do not."""
    pytest.importorskip("triton", reason="Triton is only for Linux")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    printed = run_apart("compile_kernels", "90", "--formats", "int4", "int8")
    costs = figures(r"wgmma 2 +# ", printed)
    assert len(costs) == 6 and 2 < min(costs) <= max(costs) <= 6


def test_host_time(run, model, text, monkeypatch):
    from forerun.backends.torch import sampling

    monkeypatch.setattr(sampling, "logits_and_ranks", sampling.logits_and_ranks)  # it is replaced
    cases = [(1, {}, True), (3, {"logprobs": 2}, False)]
    printed = run("host_time", model, text, PROMPT=20, STEPS=6, CASES=cases)
    assert len(times := figures(r": # ms a step", printed)) == 2 and min(times) > 0


def test_lora(run, model):
    printed = run("lora", model, "int8", "--rounds", 1, PROMPT_TOKENS=8, MAX_TOKENS=4)
    shares = figures(r"with rank 16: # of the base", printed)
    assert len(shares) == 2 and min(shares) > 0


def test_mtp(run, tmp_path):
    model = MtpOracle(tmp_path, "qwen35").path
    printed = run("mtp", model, "--prompt-tokens", 16, "--prompts", 1, "--max-tokens", 48)
    assert figures("of # first guesses right", printed)[0] > 0
    assert figures("First token: # times plain", printed)[0] > 0
    assert figures("A draft token: # ms", printed)[0] > 0


@pytest.mark.parametrize(("flags", "last"), [([], "predicted"), (["--tool-call"], "no flag")])
def test_edit(run, model, flags, last):
    printed = run("edit", model, "int8", *flags, MAX_TOKENS=8)
    assert min(figures(f"{last}: 8 tokens at # tokens/s, #x; the same: True", printed)) > 0


def test_gguf_perplexity(run, model, text, tmp_path):
    """The stand-in for llama.cpp's program prints transformers' figure."""
    tokens = tokenizers.Tokenizer.from_file(f"{model}/tokenizer.json").encode(text.read_text()).ids
    chunks = torch.tensor(tokens[:64]).view(2, 32)
    with torch.no_grad():
        logits = load_oracle(model)(chunks).logits[:, 16:-1]
    wanted = torch.nn.functional.cross_entropy(logits.transpose(1, 2), chunks[:, 17:]).exp().item()
    program = tmp_path / "llama-perplexity"
    program.write_text(f"#!/bin/sh\necho 'Final estimate: PPL = {wanted} +/- 1' >&2\n")
    program.chmod(0o755)
    printed = run("gguf_perplexity", program, text, 2, model, CHUNK=32)
    assert figures(": #, llama.cpp #,", printed) == pytest.approx([wanted] * 2, rel=1e-3)


def test_peers(run, model, remote, text, tmp_path, monkeypatch):
    """Our own server stands in for the peer, and every answer is said to take two seconds."""
    stream = Remote.stream
    monkeypatch.setattr(Remote, "stream", lambda *given: replace(stream(*given), arrivals=[1, 3]))
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text(json.dumps({"prompt": CYCLE}) + "\n")
    peer = f"other={remote.base_url}"
    printed = run(
        "peers",
        *[prompts, text, "--model", model, "--speculative-model", model, "--threads", 1],
        *["--quantization", "int8", "--peer", peer, "--batch-peer", peer],
        serving=lambda *_: nullcontext(remote),
        GREEDY={"temperature": 0, "max_tokens": 24},
        PREFILL_TOKENS=16,
        LONG_TOKENS=64,
    )
    for part, rate in {"decode": 11.5, "prefill": 16, "long-context": 11.5}.items():
        assert figures(rf"{part}\W+other\W+#\W+#", printed) == [rate, 1]
    assert figures(r"crowd\W+other\W+#", printed)[0] > 0
    assert 0 < figures("#% of the time is spent outside", printed)[0] < 100
    assert 0 < figures("KL from fp32 is #,", printed)[0] < 0.1


def test_per_request(run, model, tmp_path):
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text(2 * (json.dumps({"prompt": CYCLE}) + "\n"))
    flags = ["--prompts", prompts, "--speculative-model", model, "--num-speculative-tokens", 2]
    printed = run("per_request", model, *flags, "--tokens", 6, "--runs", 1, "--fresh")
    each = figures("Each request: # #", printed)
    assert figures("worst # times", printed) == [min(each)] and min(each) > 0


def test_planning(run, model, text):
    printed = run("planning", model, text, CONTEXT=500, STEPS=20)
    assert figures("ms a step, for # draft rows", printed)[0] > 1
    with pytest.raises(SystemExit, match="8150 are needed"):
        run("planning", model, text)


def test_playground_picture(run, remote, tmp_path):
    pytest.importorskip("playwright", reason="needs Playwright")
    if not shutil.which("chromium"):
        pytest.skip("needs Chromium on the PATH; `make test` installs it where it can use apt")
    picture, schema = tmp_path / "picture.png", {"const": {"venue": "Albert Park"}}
    printed = run("playground_picture", remote.base_url, picture, SCHEMA=schema)
    assert re.search("same|identical", printed, re.IGNORECASE), printed
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("form", ["float16", "gptq", "gptq-desc-act", "awq"])
def test_random_model_and_weight_formats(run, form, model, tmp_path):
    folder = tmp_path / form
    run("random_model", "small", form, folder, SHAPES={"small": SMALL_SHAPE}, TOKENIZER=model)
    assert len(answer(plain(str(folder)), "red", greedy(max_tokens=4)).token_ids) == 4
    ours, other = run("weight_formats", model, folder, ROUNDS=1).splitlines()
    assert "(int4)" in ours and ours.endswith("1.00 of int4's")
    assert form.split("-")[0] in other.split("(")[1].lower()
    assert figures("# tokens/s", other)[0] > 0


def test_rank_memory(run, model):
    printed = run("rank_memory", model)
    assert figures("Rank # of #:", printed) == [0, 1, 0, 2, 1, 2]
    assert min(figures("# GB resident", printed)) > 0


def test_server_overhead_and_crowd(run, model, remote):
    own = {"serving": lambda *_: nullcontext(remote)}
    printed = run("server", "overhead", model, "--tokens", 4, "--pairs", 2, **own)
    assert min(figures("Offline # tokens/s, served #:", printed)) > 0
    assert run("server", "crowd", model, "--tokens", 3, **own).startswith("64 of 64 texts")


def test_server_long_prompt(run, model, remote):
    """The requests are real, and their times are made up."""

    def stream(path, body):
        trace = remote.stream(path, body)
        trace.arrivals = [0, 1, 2, 5, 12] if "messages" in body else [4]
        return trace

    stand_in = nullcontext(SimpleNamespace(stream=stream))
    flags = ["--tokens", 4, "--words", 20, "--delay", 0]
    printed = run("server", "long-prompt", model, *flags, serving=lambda *_: stand_in)
    assert figures("A prompt of # tokens took 4.0 s", printed)[0] >= 20
    assert "median 1.00 s, longest 3.00 s" in printed


def test_prefix_restart(run, model, tmp_path, monkeypatch):
    """The first process exits as soon as it has its token, with blocks still to be written."""
    monkeypatch.chdir(tmp_path)
    printed = run("prefix_restart", model, "none", 400, PAUSES=(0,))
    assert "400 tokens cached" in printed and "as cold: True" in printed


def test_start_up(run, model):
    printed = run("start_up", model, "int8")
    assert [line.split(":")[0] for line in printed.splitlines()] == ["First start", "Second start"]
    assert min(figures("peak memory # GB", printed)) > 0


def test_structured(run, model, monkeypatch):
    monkeypatch.setattr(Sampler, "metadata", Sampler.metadata)  # which the script wraps
    tasks = [("Tomas is 41.", "is_an_adult:boolean has_children:boolean")]
    record, *lines = run("structured", "extraction", model, TASKS=tasks).rsplit("\n", 3)
    assert list(json.loads(record)) == ["is_an_adult", "has_children"]
    assert "1 of 1 answers the same" in lines[1]
    printed = run("structured", "overhead", model, TASKS=tasks)
    assert figures("of a # ms plain step: #%", printed)[1] > 0
