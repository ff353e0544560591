"""Servers on loopback: the real command in a process, or the app on a thread where a test must
reach into the engine."""

import http.client
import json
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
from unittest import mock

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from forerun.config.server import KEY_VARIABLES, ServerConfig
from forerun.config.spellings import engine_config
from forerun.server.app import build_app, start_engine
from forerun.server.http.http_server import HttpServer, ServedApp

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


def read_reply(connection):
    """The status and the body of the next reply on a socket."""
    with http.client.HTTPResponse(connection) as reply:
        reply.begin()
        return reply.status, reply.read().decode()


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

    def connect(self):
        return socket.create_connection(("127.0.0.1", httpx.URL(self.url).port), PATIENCE)

    def start(self, head="", **fields):
        """A connection that has asked for a long completion, and has read nothing."""
        defaults = {"prompt": "red", "max_tokens": 1000, "ignore_eos": True}
        body = json.dumps(defaults | fields).encode()
        return self.send_raw(f"Content-Length: {len(body)}\r\n{head}".strip(), body)

    def send_raw(self, head, body=b""):
        """A connection that has sent these bytes, and has read nothing."""
        connection = self.connect()
        start = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json"
        connection.sendall(f"{start}\r\n{head}\r\n\r\n".encode() + body)
        return connection


@contextmanager
def serve_process(
    *flags, module=("forerun", "serve"), environment=None, python=sys.executable, ulimit=None
):
    """The endpoint also has `process`, and `log()`. `ulimit` is that command's arguments."""
    shell = ["sh", "-c", f'ulimit {ulimit} && exec "$@"', "sh"] if ulimit else []
    inherited = {name: value for name, value in os.environ.items() if name not in KEY_VARIABLES}
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            [*shell, python, "-m", *module, "--port", "0", "--threads", "1", *map(str, flags)],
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
    options = {"model": model, "threads": 1, **(engine_options or {})}
    client = start_engine(engine_config(options))
    with mock.patch.dict(os.environ):
        for name in KEY_VARIABLES:
            os.environ.pop(name, None)
        config = ServerConfig(**{"shutdown_timeout": 0, **server_options})
    app = build_app(client, config)
    listener = socket.socket(proto=socket.IPPROTO_TCP)
    listener.bind(("127.0.0.1", 0))
    # So that a client that does not read soon blocks the server's writes.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    server = HttpServer(ServedApp(app, app.state.service.fail_open_calls), config, listener)
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    wait_until(lambda: server.started)
    endpoint = Endpoint(f"http://127.0.0.1:{listener.getsockname()[1]}")
    endpoint.unanswered = server.server_state.tasks
    endpoint.shut_down = lambda: setattr(server, "should_exit", True)
    endpoint.service = app.state.service
    endpoint.uploads = server._guard.uploads
    endpoint.engine = client.engine
    endpoint.turnstile = Turnstile(endpoint.engine)
    try:
        with endpoint.http:
            yield endpoint
    finally:
        endpoint.turnstile.allow()
        client.stop()
        endpoint.shut_down()
        thread.join()
