"""Clients that connect and say nothing, upload slowly, or do not read."""

import asyncio
import json
import resource
import signal
import socket
import ssl
import threading
import time
from contextlib import ExitStack, suppress

import httpx
import pytest
import trustme

from forerun.server.http import responses, uploads
from forerun.server.http.deadlines import LEAST_BYTES_A_SECOND, TimeAllowance
from support.servers import PATIENCE, read_reply, serve_process, serve_thread, wait_until

OFF = {"num_speculative_tokens": 0}


def read_to_end(connection):
    data = b""
    with suppress(ConnectionResetError):
        while chunk := connection.recv(2**16):
            data += chunk
    return data


def stall(server, size):
    """An upload that lacks its last byte."""
    return server.send_raw(f"Content-Length: {size}", b'{"prompt": "a"'.ljust(size - 1))


@pytest.mark.parametrize("uses_tls", [False, True])
def test_idle_connections_make_way_whatever_the_limit_on_files(tiny, tmp_path, uses_tls):
    authority, trust = trustme.CA(), ssl.create_default_context()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    authority.configure_trust(trust)
    flags = ["--ssl-certfile", tmp_path / "pem"] if uses_tls else []
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    with (
        serve_process(tiny, *flags, "--receive-timeout=1000", ulimit="-n 256") as server,
        httpx.Client(base_url=server.url, verify=trust, trust_env=False, timeout=PATIENCE) as http,
        ExitStack() as stack,
    ):
        idle = [stack.enter_context(server.connect()) for _ in range(1050)]
        assert http.get("/health").status_code == 200
        assert http.post("/v1/completions", json={"prompt": "a", "guided_regex": "b"}).is_success
        assert read_to_end(idle[0]) == b""
        assert "ulimit -n" in server.log() and "Traceback" not in server.log()


def test_requests_that_are_being_answered_keep_their_connections(tiny):
    with serve_thread(tiny, OFF, max_connections=4) as server, ExitStack() as stack:
        held = [stack.enter_context(server.start(max_tokens=1)) for _ in range(3)]
        wait_until(lambda: len(server.unanswered) == 3 and server.turnstile.waiting)
        for _ in range(3):
            stack.enter_context(server.connect())
            stack.enter_context(stall(server, 100))
        refusal = server.http.post("/v1/completions", json={"prompt": "a"})
        assert refusal.status_code == 503 and "--max-connections" in refusal.text
        assert server.http.get("/health").status_code == 200
        server.turnstile.allow()
        assert [read_reply(connection)[0] for connection in held] == [200] * 3
        assert server.complete(prompt="a")["choices"]


def test_a_request_frees_its_place_as_soon_as_its_reply_is_whole(tiny, monkeypatch):
    until_disconnect, is_over = responses.until_disconnect, threading.Event()

    async def linger(*arguments):
        error = await until_disconnect(*arguments)
        while not is_over.is_set():
            await asyncio.sleep(0.01)
        return error

    monkeypatch.setattr(responses, "until_disconnect", linger)
    with serve_thread(tiny, OFF, max_connections=4) as server, ExitStack() as stack:
        stack.callback(is_over.set)
        server.turnstile.allow()
        for _ in range(5):
            assert server.complete(prompt="a", max_tokens=1)["choices"]


def test_heads_and_bodies_have_deadlines(tiny):
    with serve_thread(tiny, receive_timeout=0.3) as server:
        with server.connect() as silent, server.connect() as half, stall(server, 100) as upload:
            half.sendall(b"GET /health HTTP/1.1\r\nHo")
            status, body = read_reply(upload)
            assert status == 408 and "--receive-timeout" in body
            assert read_to_end(silent) == read_to_end(half) == read_to_end(upload) == b""
        with server.connect() as second:
            second.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert read_reply(second)[0] == 200
            second.sendall(b"G")
            assert read_to_end(second) == b""
        with server.start(max_tokens=1) as patient:  # waiting for the engine is not its fault
            time.sleep(0.6)
            server.turnstile.allow()
            assert read_reply(patient)[0] == 200


def test_a_trickle_runs_out_of_time_and_a_steady_transfer_does_not():
    trickle, steady = TimeAllowance(30), TimeAllowance(30)
    for _ in range(40):
        trickle.record(1, 1)
        steady.record(20, 21 * LEAST_BYTES_A_SECOND)
    assert trickle.seconds < 0 and steady.seconds == 30


def test_large_heads_are_refused(server):
    headers = {f"x-{number}": "a" for number in range(300)}
    assert server.http.get("/health", headers=headers).status_code == 431
    with server.connect() as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nX: ".ljust(2**16 + 1, b"a"))
        assert read_reply(connection)[0] == 400


def test_bodies_share_a_total_and_stalled_ones_give_way(tiny, monkeypatch):
    monkeypatch.setattr(uploads, "_STALL_SECONDS", 1000)
    size, headers = 400_000, {"content-type": "application/json"}
    with serve_thread(tiny, max_total_body_bytes=2 * size) as server:

        def post(length):
            body = json.dumps({"prompt": "a"}).ljust(length)
            return server.http.post("/tokenize", content=body, headers=headers)

        with stall(server, size) as first, stall(server, size - 9) as second:
            wait_until(lambda: server.uploads._bytes.held == 2 * size - 11)
            refusal = post(size)
            assert refusal.status_code == 429 and "--max-total-body-bytes" in refusal.text
            assert post(1000).status_code == 200
            monkeypatch.setattr(uploads, "_STALL_SECONDS", 0.2)
            wait_until(lambda: post(size).status_code == 200)
            assert read_reply(first)[0] == 408
            server.turnstile.allow()
            second.sendall(b"}")
            assert read_reply(second)[0] == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_is_not_read_is_given_up(tiny, stream):
    with serve_thread(tiny, OFF, send_timeout=0.2) as server:
        with server.start(stream=stream, n=4, logprobs=20, max_tokens=300) as connection:
            wait_until(lambda: server.turnstile.waiting)
            server.turnstile.allow()
            wait_until(lambda: not server.unanswered)
            data = read_to_end(connection)
        assert data.startswith(b"HTTP/1.1 200") and b"speculative_decoding" not in data


def test_sigterm_gives_a_stalled_upload_a_503_and_lets_another_finish(tiny):
    with serve_process(tiny) as server, stall(server, 99) as stalled, stall(server, 99) as slow:
        assert server.http.get("/health").status_code == 200
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: "Shutting down" in server.log())
        slow.sendall(b"}")
        assert read_reply(slow)[0] == 200
        status, body = read_reply(stalled)
        assert status == 503 and "shut down" in json.loads(body)["error"]["message"]
        assert server.process.wait(PATIENCE) == 0 and "Traceback" not in server.log()


def test_a_unix_socket_replaces_a_stale_one_and_is_removed(tiny, tmp_path_factory):
    path = tmp_path_factory.mktemp("uds") / "s"
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(path))
    flags = ["--uds", path, "--enable-request-id-headers"]
    with (
        serve_process(tiny, *flags, "--disable-access-log-for-endpoints=/health,/a") as server,
        httpx.Client(transport=httpx.HTTPTransport(uds=str(path)), base_url="http://any") as http,
    ):
        assert len(http.get("/health?a").headers["x-request-id"]) == 32
        assert http.get("/version", headers={"x-request-id": "7"}).headers["x-request-id"] == "7"
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0 and not path.exists()
        assert "/version" in server.log() and "/health" not in server.log()
