"""Clients that leave or lag, a full queue, and failures inside the engine."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

from forerun.checkpoints.repository import Repository
from forerun.checkpoints.tokenizer import Tokenizer
from forerun.speculation.drafters.ngram.datastore import write_datastore
from support.runs import answer, greedy
from support.servers import PATIENCE, serve_process, serve_thread, wait_until

OFF = {"num_speculative_tokens": 0}


def fail_on_token(engine, token):
    forward = engine.runner.forward

    def failing(spans):
        if any(list(span.tokens) == [token] * 3 for span in spans):
            raise RuntimeError("a kernel broke")
        return forward(spans)

    engine.runner.forward = failing


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_blocks(tiny, stream):
    with serve_thread(tiny, OFF | {"max_num_seqs": 2}, max_queued=0) as server:
        server.turnstile.allow(3)
        with server.start(stream=stream, n=2):
            wait_until(lambda: server.turnstile.steps == 3 and server.turnstile.waiting)
            assert server.metric("kv_cache_usage_perc") > 0
        wait_until(lambda: not server.unanswered)
        server.turnstile.allow(1)
        wait_until(lambda: server.metric("request_success_total", finished_reason="abort") == 2)
        assert server.metric("kv_cache_usage_perc") == server.metric("num_requests_running") == 0
        server.turnstile.allow()
        assert len(server.complete(prompt="a", n=2)["choices"]) == 2


def test_a_reader_that_reads_nothing_stalls_nobody(tiny):
    with serve_thread(tiny, OFF, min_chunk_interval=0) as server:
        server.turnstile.allow()
        with server.start(stream=True, n=2, logprobs=20):
            wait_until(lambda: server.engine.stats().tokens.generated == 2000)
            assert server.complete(prompt="a")["usage"]["completion_tokens"] == 16
            assert server.metric("kv_cache_usage_perc") == 0
            wait_until(lambda: len(server.unanswered) == 1)


def test_a_full_queue_is_a_429(tiny):
    with serve_thread(tiny, {"max_num_seqs": 1}, max_queued=1) as server:
        with ThreadPoolExecutor() as pool:
            held = pool.submit(server.complete, prompt="a", n=2)
            wait_until(lambda: server.turnstile.waiting)
            with pytest.raises(openai.RateLimitError) as refusal:
                server.client().completions.create(model=tiny, prompt="a")
            server.turnstile.allow()
        assert refusal.value.response.headers["retry-after"] == "1"
        assert len(held.result()["choices"]) == 2
        assert len(server.complete(prompt="a")["choices"]) == 1


def test_the_openai_client_gets_past_a_full_queue_by_itself(tiny):
    with serve_thread(tiny, {"max_num_seqs": 1}, max_queued=0) as server:
        statuses = []

        def make_room(response):
            statuses.append(response.status_code)
            server.turnstile.allow()
            held.result()

        http = openai.DefaultHttpxClient(event_hooks={"response": [make_room]})
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", http_client=http)
        with ThreadPoolExecutor() as pool, client:
            held = pool.submit(server.complete, prompt="a")
            wait_until(lambda: server.turnstile.waiting)
            assert client.completions.create(model=tiny, prompt="a").usage.completion_tokens
            with pytest.raises(openai.BadRequestError):
                client.completions.create(model=tiny, prompt="")
        assert statuses == [429, 200, 400]


def test_tokenizing_blocks_nobody(tiny, monkeypatch):
    with serve_thread(tiny) as server, ThreadPoolExecutor() as pool:
        server.turnstile.allow()
        tokenizer, entered, done = server.engine.tokenizer, [], threading.Event()
        encode = tokenizer.encode

        def slow_encode(text, *options, **named):
            if "slow" in text:
                entered.append(text)
                assert done.wait(PATIENCE)
            return encode(text, *options, **named)

        monkeypatch.setattr(tokenizer, "encode", slow_encode)
        chat = {"messages": [{"role": "user", "content": "slow"}], "max_tokens": 1}
        slow = [
            pool.submit(server.complete, prompt="slow"),
            pool.submit(server.post, "/tokenize", prompt="slow"),
            pool.submit(server.post, "/v1/chat/completions", **chat),
        ]
        wait_until(lambda: len(entered) == 3)
        assert server.complete(prompt="a")["usage"]["completion_tokens"] == 16
        done.set()
        assert all(future.result() for future in slow)


def test_a_call_that_is_being_tokenized_when_the_drain_ends_gets_a_503(tiny, monkeypatch):
    with serve_thread(tiny) as server, ThreadPoolExecutor() as pool:
        entered, done = threading.Event(), threading.Event()
        monkeypatch.setattr(
            server.engine.tokenizer, "encode", lambda *_, **__: entered.set() or done.wait(PATIENCE)
        )
        reply = pool.submit(server.http.post, "/tokenize", json={"prompt": "a"})
        assert entered.wait(PATIENCE)
        server.shut_down()
        assert reply.result().status_code == 503
        done.set()


def test_a_failed_pass_fails_only_the_request_at_fault(tiny, offline):
    options = {"speculative_model": tiny, "num_speculative_tokens": 3}
    with serve_thread(tiny, options) as server, ThreadPoolExecutor() as pool:
        fail_on_token(server.engine, 7)
        server.turnstile.allow(2)
        innocent = pool.submit(server.complete, prompt="red", max_tokens=32)
        wait_until(lambda: server.turnstile.steps == 2 and server.turnstile.waiting)
        # Its headers come as it is queued, so it shares a pass with the other request.
        stream = server.client().completions.create(model=tiny, prompt=[7] * 3, stream=True)
        server.turnstile.allow()
        with pytest.raises(openai.APIError, match="This request failed"):
            list(stream)
        reply = innocent.result()
        assert reply["choices"][0]["text"] == answer(offline, "red", greedy()).text
        assert reply["metrics"]["speculative_decoding"]["num_accepted_draft_tokens"] > 0

        response = server.http.post("/v1/completions", json={"prompt": [7] * 3})
        assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")
        assert server.http.get("/health").status_code == 200
        assert server.metric("kv_cache_usage_perc") == 0


def test_health_fails_while_a_step_stalls_but_not_while_idle(tiny):
    with serve_thread(tiny, stall_timeout=0) as server, ThreadPoolExecutor() as pool:
        assert server.http.get("/health").status_code == 200
        held = pool.submit(server.complete, prompt="a")
        wait_until(lambda: server.turnstile.waiting)
        response = server.http.get("/health")
        server.turnstile.allow()
        assert response.status_code == 503 and "stalled" in response.text
        held.result()
        wait_until(lambda: server.http.get("/health").status_code == 200)


def test_health_and_requests_fail_once_the_loop_has_died(tiny):
    with serve_thread(tiny) as server:
        server.engine.step = server.engine.recover = None
        for response in (
            server.http.post("/v1/completions", json={"prompt": "a"}),
            wait_until(lambda: (r := server.http.get("/health")).is_error and r),
        ):
            assert response.status_code >= 500
        for stream in (False, True):
            response = server.http.post("/v1/completions", json={"prompt": "a", "stream": stream})
            assert response.status_code == 503 and "died" in response.text


def test_a_small_request_behind_a_large_one_waits_a_few_steps(tiny):
    with (
        serve_thread(tiny, OFF | {"max_num_seqs": 16}) as server,
        server.start(prompt=["red"] * 8, n=128),
    ):
        server.turnstile.allow(5)
        wait_until(lambda: server.turnstile.steps == 5 and server.turnstile.waiting)
        small = server.client().completions.create(
            model=tiny, prompt="a", max_tokens=1, stream=True
        )
        # Its headers may come just before it is queued.
        wait_until(lambda: not server.service.engine_client._orders.empty())
        server.turnstile.allow(4)
        assert next(small).choices[0].finish_reason


def test_the_server_outlives_a_smaller_datastore_copied_over_its_own(tiny, tmp_path):
    tokenizer, ids = Tokenizer(Repository(tiny)), np.arange(200_000) % 97 + 3
    write_datastore(tmp_path / "used", [ids], tokenizer)
    write_datastore(tmp_path / "small", [ids[:9]], tokenizer)
    with serve_process(tiny, "--datastore", tmp_path / "used", "--spec-tokens", 3) as server:
        before = server.complete(prompt=ids[:20].tolist())
        shutil.copytree(tmp_path / "small", tmp_path / "used", dirs_exist_ok=True)
        after = server.complete(prompt=ids[:20].tolist())
        assert after["choices"] == before["choices"]
        assert after["metrics"]["speculative_decoding"]["num_draft_tokens"] > 0
