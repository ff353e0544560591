"""Ten times the job takes about ten times the Python and the memory, at most.

Work is counted in lines run, function by function, so that a small quadratic term cannot hide
behind a large linear one. Kernels and copies of lists are not counted: attention already reads
the whole context for each token.
"""

import gc
import re
import sys
import tracemalloc
from collections import Counter
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import forerun
from forerun import LLM
from forerun.checkpoints.repository import Repository
from forerun.checkpoints.tokenizer import Tokenizer
from forerun.config.engine import EngineConfig
from forerun.config.server import ServerConfig
from forerun.server.http.metrics import Metrics
from forerun.server.protocols.openai import generation
from forerun.server.protocols.openai.chat import ChatCall
from forerun.server.protocols.openai.completions import CompletionCall
from forerun.server.protocols.openai.schemas import ChatBody, CompletionBody
from forerun.server.protocols.served_model import ServedModel
from forerun.speculation.drafters.ngram.datastore import Datastore, write_datastore
from support.heads import Eagle3
from support.runs import use_free_rows

SOURCE = str(Path(forerun.__file__).parent)
# Quadratic work grows a hundredfold. Linear work varies with what the answers happen to hold.
MOST_GROWTH = 25
EVERYTHING = {
    "temperature": 0,
    "stream": True,
    "stop": ["never", "nor this"],
    "bad_words": ["quick fox"],
    "presence_penalty": 0.1,
    "return_drafters": True,
    "return_token_ids": True,
}


def lines_run(work):
    counts = Counter()

    def count(frame, event, _):
        counts[frame.f_code] += 1
        return count

    sys.settrace(lambda frame, *_: count if frame.f_code.co_filename.startswith(SOURCE) else None)
    try:
        work()
    finally:
        sys.settrace(None)
    return counts


def peak_bytes(work):
    gc.collect()
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def too_steep(job):
    """The functions whose work grows too fast. Those that do next to nothing are let off."""
    small, large = (lines_run(partial(job, scale)) for scale in (1, 10))
    least = large.total() / 2000
    return {
        f"{Path(code.co_filename).name}:{code.co_name}": (small[code], lines)
        for code, lines in large.items()
        if lines > MOST_GROWTH * small[code] + least
    }


def stream(service, job):
    """Makes a chunk at every step, which over a socket would depend on timing."""
    service.engine.reset()
    places = {request: place for place, request in enumerate(job.prepare())}
    for news in filter(None, service.engine.run(list(places))):
        list(job.chunks({places[request]: request.output() for request in news}))
    for request in places:
        assert all(choice.finish_reason == "length" for choice in request.choices)


def long_completion(service, scale):
    text = "red green blue \n" * 10 * scale
    fields = {"logprobs": 2, "echo": True, "prediction": text, "ignore_eos": True}
    body = CompletionBody(prompt=text, max_tokens=30 * scale, **EVERYTHING, **fields)
    stream(service, CompletionCall(service.model, body))


def long_chat(service, scale):
    messages = [{"role": "user", "content": "red green blue"}] * 2 * scale
    fields = {"logprobs": True, "guided_regex": "([^x]{9}x)*y{999}", "logit_bias": {"0": -99}}
    body = ChatBody(messages=messages, max_tokens=30 * scale, **EVERYTHING, **fields)
    stream(service, ChatCall(service.model, body))


def many_prompts(service, scale):
    prompts = [f"{number:03} red\n" for number in range(8 * scale)]
    body = CompletionBody(prompt=prompts, max_tokens=4, ignore_eos=True, **EVERYTHING)
    stream(service, CompletionCall(service.model, body))


def many_choices(service, scale):
    body = CompletionBody(prompt="red\n", n=8 * scale, max_tokens=4, ignore_eos=True, **EVERYTHING)
    stream(service, CompletionCall(service.model, body))


@pytest.fixture(scope="module")
def serving(language, fitted, tmp_path_factory):
    def load(drafter):
        options = {"speculative_model": language.path, "num_speculative_tokens": 3}
        if drafter == "eagle3":
            options["speculative_model"] = fitted(Eagle3).save(tmp_path_factory.mktemp("heads"))
        elif drafter == "planned":
            options = {}
        sizes = {"block_size": 2, "num_gpu_blocks_override": 4096, "max_num_batched_tokens": 128}
        engine = use_free_rows(LLM(language.path, threads=1, **sizes, **options))._engine
        engine.add_observer(Metrics(engine, "language"))
        return SimpleNamespace(engine=engine, model=ServedModel(engine, ServerConfig()))

    return load


@pytest.mark.parametrize(
    ("job", "drafter"),
    [
        (long_completion, "model"),
        (long_completion, "eagle3"),
        (long_completion, "planned"),
        (long_chat, "model"),
        (many_prompts, "model"),
        (many_choices, "eagle3"),
    ],
)
def test_work_grows_with_the_job(serving, job, drafter):
    service = serving(drafter)
    steep = too_steep(partial(job, service))
    assert service.engine.stats().speculation.totals.num_accepted_draft_tokens > 0
    assert not steep


def test_a_planted_scan_of_the_whole_answer_is_noticed(serving, monkeypatch):
    runs = generation.drafted_runs
    monkeypatch.setattr(generation, "drafted_runs", lambda answer, _: runs(answer, 0))
    assert "outputs.py:drafted_runs" in too_steep(partial(long_completion, serving("model")))


@pytest.mark.parametrize("job", [long_completion, many_prompts])
def test_memory_grows_with_the_job(serving, job):
    service = serving("model")
    job(service, 1)  # fills what is cached once
    small, large = (peak_bytes(partial(job, service, scale)) for scale in (1, 10))
    assert large < 12 * small


def test_a_larger_datastore_is_searched_as_fast_and_stays_on_disk(tiny, tmp_path):
    tokenizer, rng = Tokenizer(Repository(tiny)), np.random.default_rng(0)

    def costs(size):
        documents = rng.integers(2, 20, (size // 100, 100))
        queries, folder = documents[:20, :16].tolist(), tmp_path / str(size)
        building = peak_bytes(lambda: write_datastore(folder, documents, tokenizer))
        opening = peak_bytes(lambda: Datastore(folder, tokenizer))
        store = Datastore(folder, tokenizer)
        searching = lines_run(lambda: list(map(store.longest_match, queries))).total()
        return np.array([building, opening, searching])

    costs(2000)  # imports the sorter
    assert np.all(costs(200_000) < [11, 1.5, 1.5] * costs(20_000))


def test_the_table_of_limits_gives_each_flags_default():
    table = (Path(__file__).parents[1] / "docs/limits.md").read_text()
    rows = re.findall(r"\| ([\d,]+) \|[^|]*\| `--([\w-]+)` \|", table)
    stated = {flag.replace("-", "_"): int(value.replace(",", "")) for value, flag in rows}
    defaults = vars(EngineConfig("model")) | vars(ServerConfig())
    assert stated == {name: defaults[name] for name in stated}
    bounds = {name for name in vars(ServerConfig()) if name.startswith("max_")}
    assert bounds - set(stated) == {"max_log_len"}
