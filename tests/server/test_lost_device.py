"""A server whose GPU has failed for good."""

import socket
from concurrent.futures import ThreadPoolExecutor

import httpx

from forerun.backends.torch import backend as torch_backend
from forerun.cli.main import main
from forerun.models.runner import Runner
from forerun.server.http import http_server
from support.servers import PATIENCE


def test_it_answers_its_open_request_and_exits_with_the_reason(tiny, monkeypatch, capsys):
    def fail(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    def ask(listener: socket.socket, _):
        monkeypatch.setattr(Runner, "forward", fail)
        monkeypatch.setattr(torch_backend, "_synchronize", fail)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1/completions"
        options = {"json": {"prompt": "a"}, "timeout": PATIENCE, "trust_env": False}
        replies.append(client.submit(httpx.post, url, **options))

    monkeypatch.setattr(http_server, "announce", ask)
    for name in ("signal.signal", "shorten_pauses"):  # they would change this process for good
        monkeypatch.setattr(f"{http_server.__name__}.{name}", lambda *_: None)
    with ThreadPoolExecutor(1) as client:
        replies = []
        assert (
            main(["serve", tiny, "--backend", "torch", "--host", "127.0.0.1", "--port", "0"]) == 1
        )
    assert replies[0].result().status_code == 503
    assert "illegal memory access" in replies[0].result().text
    assert "cannot use it again; restart it." in capsys.readouterr().err.splitlines()[-1]
