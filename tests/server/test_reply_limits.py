"""The room that calls take: places in the queue, threads, and the size of their replies."""

import asyncio
import gc
import json
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import openai
import pytest

from forerun.server.http import encoding
from forerun.server.workers import Workers
from support.servers import PATIENCE, read_reply, serve_thread, wait_until

OFF = {"num_speculative_tokens": 0}
COMPLETE = "/v1/completions"
NO_END = {"logit_bias": {"0": -100}, "temperature": 0}


def status_of(server, **body):
    return server.http.post(COMPLETE, json={"prompt": "a", "max_tokens": 1, **body}).status_code


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": [5] * 1000, "n": 128, "echo": True, "logprobs": 20, "max_tokens": 1},
        {"prompt": [5] * 1000, "n": 128, "prompt_logprobs": 20, "max_tokens": 1},
        {"prompt": [[5] * 1000] * 64, "echo": True, "logprobs": 20, "max_tokens": 0},
        {"prompt": "a", "n": 128, "logprobs": 20, "max_tokens": 1000},
        {"prompt": "a", "n": 128, "logprobs": 20, "max_tokens": None, "ignore_eos": True},
    ],
)
def test_a_reply_that_would_be_too_large_is_refused_before_any_step(tiny, fields, stream):
    with serve_thread(tiny, OFF) as server:
        refusal = server.http.post(COMPLETE, json=fields | {"stream": stream})
        assert refusal.status_code == 400 and "--max-reply-size" in refusal.text


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_without_max_tokens_fails_only_when_it_outgrows_the_limit(tiny, stream):
    fields = {"prompt": "a", "logprobs": 20, "max_tokens": None, "stream": stream}
    with serve_thread(tiny, OFF, max_reply_size=3000) as server, ThreadPoolExecutor() as pool:
        server.turnstile.allow(30)
        reply = pool.submit(server.http.post, COMPLETE, json=fields | NO_END)
        wait_until(lambda: server.turnstile.steps == 30 and not server.service.admission._running)
        server.turnstile.allow()
        assert "The reply has reached" in reply.result().text
        assert server.engine.stats().tokens.generated <= 31
        assert status_of(server, **fields, logit_bias={"0": 100}) == 200


def test_large_replies_share_a_total_and_leave_room_for_small_ones(tiny):
    large = {"logprobs": 20, "max_tokens": 500, "ignore_eos": True}  # about 85,000
    with serve_thread(tiny, OFF, max_total_reply_size=2 * 85_000) as server:
        with server.start(**large) as unread:
            wait_until(lambda: server.turnstile.waiting)
            server.turnstile.allow()
            unread.recv(1)
            refusal = server.http.post(COMPLETE, json={"prompt": "a", **large})
            assert refusal.status_code == 429 and "--max-total-reply-size" in refusal.text
            assert status_of(server, logprobs=20, max_tokens=16) == 200
        wait_until(lambda: status_of(server, **large) == 200)


def test_when_replies_outgrow_the_total_the_largest_fails(tiny):
    fields = {"logprobs": 20, "max_tokens": 120, "ignore_eos": False, **NO_END}
    with (
        serve_thread(tiny, OFF, max_total_reply_size=80_000) as server,
        server.start(n=4, **fields) as large,
        server.start(**fields) as small,
    ):
        wait_until(lambda: len(server.service.admission._running) == 2)
        server.turnstile.allow(110)
        wait_until(lambda: len(server.service.admission._running) == 1)
        server.turnstile.allow()
        assert (read_reply(large)[0], read_reply(small)[0]) == (429, 200)


def test_finished_sequences_of_an_unread_stream_hold_no_place(tiny):
    with (
        serve_thread(tiny, OFF | {"max_num_seqs": 64}, max_queued=0) as server,
        server.start(stream=True, n=64, max_tokens=8, logprobs=20),
    ):
        server.turnstile.allow()
        wait_until(lambda: server.engine.stats().tokens.generated == 64 * 8)
        assert status_of(server, n=64) == 200
        wait_until(lambda: len(server.unanswered) == 1)


@pytest.mark.parametrize("hoard", [[33], [1] * 33], ids=["one large call", "another key"])
def test_a_queue_that_one_client_fills_has_room_for_a_small_call(tiny, hoard):
    with (
        serve_thread(tiny, OFF | {"max_num_seqs": 1}, max_queued=32, api_key=["a", "b"]) as server,
        ExitStack() as stack,
    ):
        for choices in hoard:
            stack.enter_context(server.start("Authorization: Bearer a", n=choices, max_tokens=1))
        wait_until(lambda: len(server.service.admission._running) == len(hoard))
        with pytest.raises(openai.RateLimitError):
            server.client(api_key="a").completions.create(model=tiny, prompt="a", n=3)
        small = server.client(api_key="b").completions.create(model=tiny, prompt="a", stream=True)
        server.turnstile.allow()
        assert list(small)[-1].choices[0].finish_reason


def test_tokenizing_and_detokenizing_have_limits(tiny):
    with serve_thread(tiny, max_reply_size=1600) as server:
        assert server.post("/tokenize", prompt="1" * 1500)["count"] >= 1500
        for path, body in [
            ("/tokenize", {"prompt": "1" * 1700}),
            ("/tokenize", {"messages": [{"role": "user", "content": "1" * 1700}]}),
            ("/tokenize", {"prompt": "1" * 200, "return_token_strs": True}),
            ("/detokenize", {"tokens": [5] * 101}),
        ]:
            refusal = server.http.post(path, json=body)
            assert refusal.status_code == 400 and "--max-reply-size" in refusal.text


def test_large_jobs_neither_hold_up_small_ones_nor_run_together():
    async def run():
        workers, release, started = Workers(), threading.Event(), []

        def block(name):
            started.append(name)
            assert release.wait(PATIENCE)

        large = [
            asyncio.ensure_future(workers.run("prepare", 2**23, partial(block, number)))
            for number in range(50)
        ]
        while not started:
            await asyncio.sleep(0.001)
        for task in large[:-1]:
            task.cancel()
        for size in (10, 2**14, 2**19):
            assert await workers.run("prepare", size, lambda: "done") == "done"
        assert started == [0]  # though it was cancelled, it still takes its memory
        release.set()
        await large[-1]
        assert started == [0, 49]

    asyncio.run(run())


def test_a_large_value_is_encoded_in_small_calls_to_the_same_json(monkeypatch):
    entries = [None, *({token: {"logprob": -0.5, "text": "é\u2028"}} for token in range(40_000))]
    value = {"choices": [{"ids": list(range(100_000)), "entries": entries}, {}, []], "none": None}
    encode, lengths = encoding._encode, []

    def measured(part):
        lengths.append(len(text := encode(part)))
        return text

    monkeypatch.setattr(encoding, "_encode", measured)
    pieces = encoding.json_pieces(value)
    assert b"".join(pieces).decode() == json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    assert max(lengths) < 10_000 and max(map(len, pieces)) == encoding.PIECE_BYTES
    event, blank = b"".join(encoding.event_pieces([value])).decode().splitlines()
    assert json.loads(event.removeprefix("data: ")) == json.loads(b"".join(pieces)) and not blank


def test_a_silent_stream_gets_comment_lines_that_clients_pass_over(tiny):
    with serve_thread(tiny, OFF, sse_keep_alive_interval=0.01) as server:
        options = {"model": tiny, "prompt": [5] * 500, "temperature": 0}
        large = {"echo": True, "logprobs": 20}  # its first event takes several writes
        stream = server.client().completions.create(**options, **large, stream=True)
        with server.http.stream("POST", COMPLETE, json=options | {"stream": True}) as raw:
            lines = raw.iter_lines()
            assert [next(lines) for _ in range(6)] == [": keep-alive", ""] * 3
            server.turnstile.allow()
            assert list(filter(None, lines))[-1] == "data: [DONE]"
        whole = server.client().completions.create(**options, **large)
        assert "".join(chunk.choices[0].text for chunk in stream) == whole.choices[0].text


def test_keep_alives_can_be_turned_off(tiny):
    with (
        serve_thread(tiny, OFF, sse_keep_alive_interval=0) as server,
        server.http.stream("POST", COMPLETE, json={"prompt": "a", "stream": True}) as raw,
    ):
        wait_until(lambda: server.turnstile.waiting)
        server.turnstile.allow()
        assert b"keep-alive" not in raw.read()


@pytest.mark.parametrize(
    "fields",
    [
        {"max_tokens": 1, "truncate_prompt_tokens": 5},
        {"max_tokens": 1, "truncate_prompt_tokens": 5, "stream": True},
        {"truncate_prompt_tokens": 5, "allowed_token_ids": [0], "min_tokens": 1},
        {"truncate_prompt_tokens": 5, "allowed_token_ids": [0], "min_tokens": 1, "stream": True},
        {},
        {"temperature": "hot"},
        {"temperature": -1},
        {"stop": ["a"] * 40_000},
        {"temperature": float("nan")},
    ],
    ids=lambda fields: ",".join(fields),
)
def test_a_call_is_freed_without_waiting_for_the_garbage_collector(tiny, fields):
    """A large body is few objects, so a reference cycle would keep many before a collection."""
    body = json.dumps({"prompt": "a" * 10**6, **fields})
    with serve_thread(tiny, OFF) as server:
        server.turnstile.allow()

        def post():
            with server.send_raw(f"Content-Length: {len(body)}", body.encode()) as connection:
                read_reply(connection)
            wait_until(lambda: not server.unanswered)

        post()
        gc.disable()
        tracemalloc.start()
        try:
            for _ in range(6):
                post()
            held, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
            gc.enable()
    assert held < 3 * len(body)
