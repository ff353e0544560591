"""The real hub client, against a stand-in for the hub on this machine."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest

from forerun import LLM
from forerun.errors import ModelError
from support.architectures import edit_json, write_model
from support.families import GGUF_FOLDER
from support.gguf_files import write_gguf
from support.models import write_llama
from support.quantizers import write_quantized


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        path, folder = unquote(urlsplit(self.path).path), self.server.folder
        files = {file.name: file for file in folder.iterdir() if file.is_file()}
        name = path.rpartition("/")[2]
        if "/gated/" in path or self.server.is_gated:
            self.reply(401, b"", "GatedRepo")
        elif self.server.is_down:
            self.reply(503, b"")
        elif name in self.server.blips:
            self.server.blips.remove(name)
            self.reply(403, b"")  # as a proxy might; the client itself does not try again
        elif "/tree/" in path and not self.server.is_mirror:
            listing = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in files]
            self.reply(200, json.dumps(listing).encode())
        elif "/resolve/" in path and name in files:
            self.send_file(files[name])
        else:
            self.reply(404, b"", "" if self.server.is_mirror else "EntryNotFound")

    do_HEAD = do_GET

    def send_file(self, path):
        body, asked = path.read_bytes(), self.headers["Range"]
        if self.command == "HEAD":
            self.reply(200, body, size=self.server.sizes.get(path.name))
        elif asked and not self.server.is_mirror:
            first, last = map(int, asked.removeprefix("bytes=").split("-"))
            self.server.ranges += 1
            self.reply(206, body[first : last + 1].ljust(last + 1 - first, b"\0"))
        else:
            self.server.sent.add(path.name)
            self.reply(200, body)

    def reply(self, status, body, error="", size=None):
        self.send_response(status)
        self.send_header("Content-Length", size or len(body))
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", self.server.commit)
        self.send_header("X-Error-Code", error)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    """Serves one folder under every name."""

    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.home, self.folder, self.commit = home, None, "c" * 40
        self.requests, self.sent, self.blips = 0, set(), []
        self.sizes, self.ranges = {}, 0  # of files that are listed as longer, and parts sent
        self.is_gated = self.is_down = self.is_mirror = False

    def load(self, name, *flags, **variables):
        """In a process of its own, since the client reads its endpoint on import."""
        self.requests = 0
        environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "no_proxy": "*"}
        environment |= {"HF_HOME": str(self.home), "HF_HUB_DISABLE_TELEMETRY": "1"} | variables
        command = [
            sys.executable,
            "-m",
            "forerun",
            "generate",
            name,
            "--prompt=red",
            "--max-tokens=2",
            *flags,
        ]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    def fill_cache(self, folder):
        """As `hf download owner/model` leaves it, with no note of the files that do not exist."""
        root = self.home / "hub/models--owner--model"
        shutil.copytree(folder, snapshot := root / "snapshots" / ("c" * 40))
        (root / "refs").mkdir()
        (root / "refs/main").write_text("c" * 40)
        self.folder = Path(folder)
        return snapshot

    def assert_loads_then_needs_no_hub(self, name, *flags, **variables):
        first = self.load(name, *flags, **variables)
        assert first.returncode == 0, first.stderr
        self.is_down = True
        second = self.load(name, *flags, **variables)
        assert (second.returncode, second.stdout, self.requests) == (0, first.stdout, 1), (
            second.stderr
        )
        self.is_down = False
        return first.stdout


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


def test_a_mirror_need_not_say_why_a_file_is_not_found(hub, tiny):
    hub.folder, hub.is_mirror = Path(tiny), True
    first = hub.load("owner/model")
    assert first.returncode == 0, first.stderr
    [weights] = hub.home.glob("hub/*/snapshots/*/model.safetensors")
    weights.unlink()
    resumed = hub.load("owner/model")
    assert resumed.returncode == 0, resumed.stderr


def test_a_download_outlasts_one_failed_request(hub, tiny):
    hub.folder, hub.blips = Path(tiny), ["model.safetensors"]
    hub.assert_loads_then_needs_no_hub("owner/model")
    assert not hub.blips


def test_a_file_that_the_hub_fails_to_send_is_not_taken_for_absent(hub, tiny):
    hub.fill_cache(tiny).joinpath("chat_template.jinja").unlink()
    hub.blips = ["chat_template.jinja"] * 9
    assert "Could not download chat_template.jinja" in hub.load("owner/model").stderr


def test_a_downloaded_gated_model_opens_without_a_token(hub, tiny):
    snapshot, hub.is_gated = hub.fill_cache(tiny), True
    assert hub.load("owner/model").returncode == 0
    (snapshot / "model.safetensors").unlink()
    message = hub.load("owner/model").stderr
    assert "not fully downloaded (model.safetensors" in message and "is gated" in message


def test_a_downloaded_model_does_not_wait_for_a_hub_that_is_down(hub, tiny):
    hub.fill_cache(tiny)
    hub.is_down = True
    assert (hub.load("owner/model").returncode, hub.requests) == (0, 1)


def test_offline_mode_uses_the_cache_and_is_named_where_that_falls_short(hub, tiny):
    hub.fill_cache(tiny)
    assert hub.load("owner/model", HF_HUB_OFFLINE="1").returncode == 0
    assert "HF_HUB_OFFLINE is set" in hub.load("owner/other", HF_HUB_OFFLINE="1").stderr
    assert hub.requests == 0


def test_a_download_folder_may_start_with_a_tilde(hub, tiny, tmp_path):
    hub.folder = Path(tiny)
    hub.assert_loads_then_needs_no_hub("owner/model", "--download-dir=~/kept", HOME=str(tmp_path))


def test_a_gptq_file_of_any_name_is_found(hub, tmp_path):
    hub.folder, _ = write_quantized(write_model(tmp_path / "floats", "llama"), tmp_path, "gptq")
    (hub.folder / "model.safetensors").rename(hub.folder / "gptq_model-4bit-32g.safetensors")
    hub.assert_loads_then_needs_no_hub("owner/model")


@pytest.mark.parametrize(
    "name",
    ["owner/model-GGUF:Q4_0", "owner/model-GGUF:Q4_0.gguf", "owner/model-GGUF/tiny.Q4_0.gguf"],
)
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


def test_a_gguf_file_that_cannot_run_is_refused_before_its_download(hub, tmp_path):
    floats = write_model(tmp_path / "floats", "llama", intermediate_size=128)
    hub.folder = tmp_path

    def write(name, amend):
        write_gguf(floats, tmp_path / name, "Q8_0", amend)

    write("novel.gguf", lambda writer: writer.add_clamp_kqv(8.0))
    assert "sets attention.clamp_kqv" in hub.load("owner/model:novel").stderr
    # Its rotary factors, which the config needs, are fetched alone too.
    write("a.gguf", lambda writer: writer.add_tensor("rope_freqs.weight", np.ones(12, "f4")))
    assert "exceeds the" in hub.load("owner/model:a", "--kv-cache-memory-bytes=9000G").stderr
    assert hub.ranges == 3
    hub.sizes["a.gguf"] = 10**15
    assert "is too large: it has 1000000.0 GB" in hub.load("owner/model:a").stderr
    assert (hub.ranges, hub.sent) == (3, set())


def test_a_gguf_file_comes_from_a_mirror_that_ignores_ranges(hub, tmp_path):
    floats = write_model(tmp_path / "floats", "llama", intermediate_size=128)
    hub.folder, hub.is_mirror = tmp_path, True
    write_gguf(floats, tmp_path / "a.gguf", "Q4_0", split_max_tensors=12)
    assert hub.load("owner/model/a-00001-of-00003.gguf").returncode == 0


@pytest.mark.parametrize("name", ["owner/gated", "owner/gated:Q4_0"])
def test_a_gated_repository_is_named_as_such(hub, tiny, name):
    hub.folder = Path(tiny)
    assert f"{name} is gated" in hub.load(name).stderr


def test_a_new_commit_is_used_and_then_serves_without_the_hub(hub, tiny, bad):
    hub.fill_cache(tiny)
    old = hub.load("owner/model").stdout
    hub.folder, hub.commit = Path(bad), "d" * 40
    assert hub.assert_loads_then_needs_no_hub("owner/model") != old
    assert hub.load("owner/model", f"--revision={'c' * 40}", HF_HUB_OFFLINE="1").stdout == old


@pytest.mark.parametrize("commit", ["c" * 40, "d" * 40])
def test_a_model_that_was_tried_before_its_upload_ended(hub, tiny, tmp_path, commit):
    hub.folder = shutil.copytree(tiny, tmp_path / "part", ignore=lambda *_: ["model.safetensors"])
    assert "has no model.safetensors" in hub.load("owner/model").stderr
    hub.folder, hub.commit = Path(tiny), commit
    assert hub.load("owner/model").returncode == 0


def test_a_gguf_repository_with_a_stub_config(hub, tmp_path):
    floats = write_model(tmp_path / "floats", "llama", intermediate_size=128)
    hub.folder = tmp_path
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    write_gguf(floats, tmp_path / "tiny.Q8_0.gguf", "Q8_0")
    hub.assert_loads_then_needs_no_hub("owner/model")
    write_gguf(floats, tmp_path / "tiny.Q4_0.gguf", "Q4_0")
    advised = re.search(r"as in (\S+),", hub.load("owner/model").stderr)[1]
    assert hub.load(advised).returncode == 0


def test_a_damaged_download_is_mended_as_advised(hub, tiny):
    hub.folder = Path(tiny)
    hub.load("owner/model")
    [weights] = hub.home.glob("hub/*/snapshots/*/model.safetensors")
    weights.resolve().chmod(0o600)
    weights.write_bytes(weights.read_bytes()[:999])
    Path(re.search(r"delete (/\S+) and download", hub.load("owner/model").stderr)[1]).unlink()
    assert hub.load("owner/model").returncode == 0


def test_a_missing_shard_is_named(tmp_path):
    write_llama(tmp_path, shard_size="400KB")
    shard = sorted(tmp_path.glob("model-*"))[1]
    shutil.move(shard, tmp_path / "elsewhere")
    with pytest.raises(ModelError, match=f"has no {shard.name}"):
        LLM(str(tmp_path))


def test_a_separate_mtp_file_is_downloaded_only_if_asked_for(hub, tmp_path):
    hub.folder = tmp_path / "files"
    hub.folder.mkdir()
    shutil.copy(GGUF_FOLDER / "qwen35-without-mtp.gguf", hub.folder / "model-F16.gguf")
    shutil.copy(GGUF_FOLDER / "mtp-qwen35.gguf", hub.folder / "mtp-model-F16.gguf")
    assert "mtp-model-F16.gguf, which is not downloaded" in hub.load("owner/model:F16").stderr
    assert hub.sent == {"model-F16.gguf"}
    for flags in (["--speculative-model=mtp"], []):
        assert "mtp-model-F16.gguf (an MTP layer" in hub.load("owner/model:F16", *flags).stderr
