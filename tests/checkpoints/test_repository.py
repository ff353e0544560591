"""The real hub client, against a stand-in for the hub on this machine."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from forerun import LLM
from forerun.errors import ModelError
from support.architectures import edit_json, write_model
from support.gguf_files import write_gguf
from support.models import write_llama
from support.quantisers import write_quantised


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        path, folder = unquote(urlsplit(self.path).path), self.server.folder
        files = {file.name: file for file in folder.iterdir() if file.is_file()}
        name = path.rpartition("/")[2]
        if "/gated/" in path:
            self.reply(401, b"", "GatedRepo")
        elif name in self.server.blips:
            self.server.blips.remove(name)
            self.reply(403, b"")  # as a proxy might; the client itself does not try again
        elif "/tree/" in path:
            listing = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in files]
            self.reply(200, json.dumps(listing).encode())
        elif "/resolve/" in path and name in files:
            self.server.sent.update([name] if self.command == "GET" else [])
            self.reply(200, files[name].read_bytes())
        else:
            self.reply(404, b"", "EntryNotFound")

    do_HEAD = do_GET

    def reply(self, status, body, error=""):
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", "c" * 40)
        self.send_header("X-Error-Code", error)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    """Serves one folder under every name."""

    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.home, self.folder = home, None
        self.requests, self.sent, self.blips = 0, set(), []

    def load(self, name):
        """In a process of its own, since the client reads its endpoint on import."""
        self.requests = 0
        environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "no_proxy": "*"}
        environment |= {"HF_HOME": str(self.home), "HF_HUB_DISABLE_TELEMETRY": "1"}
        command = [
            sys.executable,
            "-m",
            "forerun",
            "generate",
            name,
            "--prompt=red",
            "--max-tokens=2",
        ]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    def assert_loads_then_needs_no_hub(self, name):
        first = self.load(name)
        assert first.returncode == 0, first.stderr
        assert self.load(name).returncode == 0
        assert self.requests == 0


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path / "hub") as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def test_only_the_needed_files_are_downloaded(hub, tmp_path):
    hub.folder = Path(write_llama(tmp_path / "model", shard_size="400KB"))
    needed = {path.name for path in hub.folder.iterdir()}
    for name in ("pytorch_model.bin", "tokenizer.model", "model.onnx", "README.md"):
        (hub.folder / name).write_text("unwanted")
    hub.assert_loads_then_needs_no_hub("owner/model")
    assert hub.sent == needed


def test_a_download_outlasts_one_failed_request(hub, tiny):
    hub.folder, hub.blips = Path(tiny), ["model.safetensors"]
    hub.assert_loads_then_needs_no_hub("owner/model")
    assert not hub.blips


def test_a_gptq_file_of_any_name_is_found(hub, tmp_path):
    hub.folder, _ = write_quantised(write_model(tmp_path / "floats", "llama"), tmp_path, "gptq")
    (hub.folder / "model.safetensors").rename(hub.folder / "gptq_model-4bit-32g.safetensors")
    hub.assert_loads_then_needs_no_hub("owner/model")


@pytest.mark.parametrize("name", ["owner/model-GGUF:Q4_0", "owner/model-GGUF/tiny.Q4_0.gguf"])
def test_one_gguf_file_is_picked(hub, tmp_path, name):
    hub.folder = Path(write_model(tmp_path / "model", "llama", intermediate_size=128))
    for kind in ("Q4_0", "Q8_0"):
        write_gguf(hub.folder, hub.folder / f"tiny.{kind}.gguf", kind)
    hub.assert_loads_then_needs_no_hub(name)
    assert hub.sent == {"tiny.Q4_0.gguf"}


def test_a_model_too_large_for_memory_is_refused_before_its_download(hub, tmp_path):
    hub.folder = Path(write_llama(tmp_path / "model"))
    edit_json(hub.folder / "config.json", intermediate_size=2**24, hidden_size=2**14)
    assert "is too large" in hub.load("owner/model").stderr
    assert "model.safetensors" not in hub.sent


@pytest.mark.parametrize("name", ["owner/gated", "owner/gated:Q4_0"])
def test_a_gated_repository_is_named_as_such(hub, tiny, name):
    hub.folder = Path(tiny)
    assert f"{name} is gated" in hub.load(name).stderr


def test_a_missing_shard_is_named(tmp_path):
    write_llama(tmp_path, shard_size="400KB")
    shard = sorted(tmp_path.glob("model-*"))[1]
    shutil.move(shard, tmp_path / "elsewhere")
    with pytest.raises(ModelError, match=f"has no {shard.name}"):
        LLM(str(tmp_path))
