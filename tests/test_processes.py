"""Forks, threads, several models and exits, each in a process of its own."""

import subprocess
import sys
import textwrap

import pytest

from support.servers import START_PATIENCE

_PRELUDE = """
import asyncio, os, signal, sys, threading, time
from concurrent.futures import ThreadPoolExecutor
from forerun import LLM, AsyncLLM, EngineError, SamplingParams

def load(kind=LLM, **options):
    drafts = {"speculative_model": sys.argv[1], "num_speculative_tokens": 3}
    return kind(sys.argv[1], threads=2, **drafts | options)

def greedy(tokens=24, **options):
    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, **options)

def ask(llm, prompt="red", params=greedy()):
    answer = llm.generate(prompt, params, use_tqdm=False)[0].outputs[0]
    return answer.token_ids, answer.spec_decode_metrics.num_accepted_draft_tokens

async def ask_async(llm, prompt="red", params=greedy()):
    answer = [output async for output in llm.generate(prompt, params)][-1].outputs[0]
    return answer.token_ids, answer.spec_decode_metrics.num_accepted_draft_tokens

def in_fork(work):
    '''What `work` returns in a child, which then exits in the ordinary way.'''
    read, write = os.pipe()
    if (child := os.fork()) == 0:
        signal.alarm(60)
        os.write(write, repr(work()).encode())
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
    return eval(os.read(read, 1 << 16))

def keep_busy(engine, work):
    '''Returns when a daemon thread is in the middle of a long job.'''
    before = engine.stats().tokens.generated
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    while engine.stats().tokens.generated < before + 20:
        time.sleep(0.001)
    return thread

ENDLESS = greedy(1000, n=64)
"""


@pytest.fixture
def run(tiny):
    def run_script(script, status=0):
        code = _PRELUDE + textwrap.dedent(script) + "\nprint('done')"
        command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", code, tiny]
        result = subprocess.run(command, capture_output=True, text=True, timeout=START_PATIENCE)
        assert result.returncode == status and "Traceback" not in result.stderr, result.stderr
        assert status or result.stdout == "done\n"

    return run_script


def test_a_fork_uses_the_parents_model_even_in_the_middle_of_another_threads_call(run):
    run("""
        llm = load()
        expected, results = ask(llm), []
        assert expected[1] > 0 and in_fork(lambda: ask(llm)) == expected

        long = greedy(400)
        thread = keep_busy(llm._engine, lambda: results.append(ask(llm, "blue", long)))
        assert in_fork(lambda: (ask(llm), llm._engine.busy)) == (expected, False)
        thread.join()
        assert results == [ask(llm, "blue", long)]
    """)


def test_forks_do_not_repeat_each_others_samples(run):
    run("""
        llm, unseeded = load(), SamplingParams(temperature=5, ignore_eos=True)
        assert in_fork(lambda: ask(llm, "a", unseeded)) != in_fork(lambda: ask(llm, "a", unseeded))
    """)


def test_a_fork_is_told_to_load_its_own_torch_model(run):
    run("""
        def child():
            try:
                ask(llm)
            except EngineError as error:
                return str(error)

        llm = load(backend="torch", device="cpu")
        assert "fork" in in_fork(child)
    """)


def test_a_fork_is_told_to_make_its_own_async_llm(run):
    run("""
        def child():
            try:
                asyncio.run(ask_async(llm))
            except EngineError as error:
                return "fork" in str(error), asyncio.run(ask_async(load(AsyncLLM)))

        llm = load(AsyncLLM)
        expected = asyncio.run(ask_async(llm))
        assert in_fork(child) == (True, expected)
        assert asyncio.run(ask_async(llm)) == expected
    """)


def test_several_models_serve_several_threads_and_outlive_each_other(run):
    run("""
        first, second, shared = load(), load(block_size=4), load(AsyncLLM)
        prompts = ["red " * count for count in range(1, 7)]
        expected = [ask(first, prompt) for prompt in prompts]
        assert all(accepted for _, accepted in expected)
        callers = [
            lambda prompt: ask(first, prompt),
            lambda prompt: ask(second, prompt),
            lambda prompt: asyncio.run(ask_async(shared, prompt)),
        ]
        with ThreadPoolExecutor(9) as threads:
            jobs = [[threads.submit(call, prompt) for call in callers] for prompt in prompts]
        assert [[job.result() for job in row] for row in jobs] == [[one] * 3 for one in expected]

        import gc
        del first, shared
        gc.collect()
        assert ask(second, prompts[0]) == expected[0]
        while threading.active_count() > 1:  # a forgotten AsyncLLM takes its thread with it
            time.sleep(0.01)
    """)


@pytest.mark.parametrize(
    "job",
    [
        "llm = load(); keep_busy(llm._engine, lambda: ask(llm, 'a', ENDLESS))",
        "llm = load(AsyncLLM); keep_busy(llm._engine, lambda: quietly(llm))",
    ],
    ids=["LLM", "AsyncLLM"],
)
def test_an_exit_in_the_middle_of_generating_keeps_its_status(run, job):
    script = f"""
        def quietly(llm):
            try:
                asyncio.run(ask_async(llm, "a", ENDLESS))
            except EngineError:
                pass

        class Lingering:
            '''Holds the interpreter half torn down for as long as a pass takes to return.'''
            def __del__(self, sleep=time.sleep):
                sleep(0.3)

        sys.modules["lingering"] = Lingering()
        {job}
        sys.exit(7)
    """
    run(script, status=7)
