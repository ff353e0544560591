"""Servers on loopback: the real command in a process, or the app on a thread where a test must
reach into the engine."""

import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import openai
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from forerun import AsyncLLM
from forerun.config.server import KEY_VARIABLES, ServerConfig
from forerun.server.app import build_app

# Only a test that is about to fail waits this long.
PATIENCE = 60
# For processes to start, of which Ray has a dozen.
START_PATIENCE = 400


def wait_until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


class Endpoint:
    def __init__(self, url):
        self.url = url
        self.http = httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False)

    def client(self, kind=openai.OpenAI, api_key="none"):
        return kind(base_url=f"{self.url}/v1", api_key=api_key, max_retries=0, timeout=PATIENCE)

    def post(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def complete(self, **body):
        return self.post("/v1/completions", **{"temperature": 0, "ignore_eos": True, **body})

    def metric(self, name, **labels):
        (value,) = [
            sample.value
            for family in text_string_to_metric_families(self.http.get("/metrics").text)
            for sample in family.samples
            if sample.name == f"vllm:{name}" and labels.items() <= sample.labels.items()
        ]
        return value

    def send_raw(self, head, body=b""):
        """A connection that has sent these bytes, and has read nothing."""
        connection = socket.create_connection(("127.0.0.1", httpx.URL(self.url).port), PATIENCE)
        start = "POST /v1/completions HTTP/1.1\r\nHost: test\r\nContent-Type: application/json"
        connection.sendall(f"{start}\r\n{head}\r\n\r\n".encode() + body)
        return connection


@contextmanager
def serve_process(*flags, module=("forerun", "serve"), environment=None, python=sys.executable):
    """The endpoint also has `process`, and `log()`."""
    inherited = {name: value for name, value in os.environ.items() if name not in KEY_VARIABLES}
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            [python, "-m", *module, "--port", "0", "--threads", "1", *map(str, flags)],
            stdout=log,
            stderr=log,
            env=inherited | (environment or {}),
        )

        def address():
            assert process.poll() is None, Path(log.name).read_text()
            return re.search(r"Serving at (\S+) ", Path(log.name).read_text())

        try:
            endpoint = Endpoint(wait_until(address, START_PATIENCE)[1])
            endpoint.process, endpoint.log = process, Path(log.name).read_text
            with endpoint.http:
                yield endpoint
        finally:
            process.kill()
            process.wait()


class Turnstile:
    """Lets a test decide when an engine's steps happen."""

    def __init__(self, engine):
        self.steps = 0
        self.waiting = False
        self._allowed = 0
        step = engine.step

        def step_when_allowed():
            while self.steps >= self._allowed:
                self.waiting = True
                time.sleep(0.001)
            self.waiting = False
            self.steps += 1
            return step()

        engine.step = step_when_allowed

    def allow(self, steps=10**9):
        self._allowed += steps

    def hold_after(self, steps):
        self._allowed = self.steps + steps


@contextmanager
def serve_thread(model, engine_options=None, **server_options):
    """The endpoint also has `service`, `engine`, `unanswered`, and a closed `turnstile`."""
    llm = AsyncLLM(model, threads=1, **engine_options or {})
    app = build_app(llm, ServerConfig(**{"api_key": [], **server_options}))
    server = uvicorn.Server(
        uvicorn.Config(app, "127.0.0.1", 0, log_config=None, ws="none", timeout_graceful_shutdown=1)
    )
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    wait_until(lambda: server.started)
    listener = server.servers[0].sockets[0]
    # So that a client that does not read soon blocks the server's writes.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    endpoint = Endpoint(f"http://127.0.0.1:{listener.getsockname()[1]}")
    endpoint.unanswered = server.server_state.tasks
    endpoint.service = app.state.service
    endpoint.engine = llm.engine_client.engine
    endpoint.turnstile = Turnstile(endpoint.engine)
    try:
        with endpoint.http:
            yield endpoint
    finally:
        endpoint.turnstile.allow()
        llm.shutdown()
        server.should_exit = True
        thread.join()
