"""Hosts and keys: who gets an answer, and what one key can learn of another."""

import pytest

from forerun.cli.main import main
from forerun.config.server import KEY_VARIABLES, ServerConfig
from forerun.errors import OptionError
from support.servers import serve_thread

OWN = ["localhost", "LocalHost:1", "localhost.", "app.localhost:3000", "127.0.0.1", "127.8.0.1:80"]
OWN += ["[::1]", "[::1]:8000", "[::ffff:127.0.0.1]:8000", "0.0.0.0:8000", "192.168.1.5"]
FOREIGN = ["other.example", "other.example:8000", "localhost.other.example", "notlocalhost"]
FOREIGN += ["127.0.0.1.other.example", "localhost@other.example", "other.example/.localhost"]
FOREIGN += ["localhost:80:80", "[other.example]", "2130706433.example"]


def status_for(server, host, path="/v1/models", **headers):
    return server.http.get(path, headers={"host": host, **headers}).status_code


def test_a_keyless_loopback_server_answers_only_to_its_own_names(server):
    assert {host: status_for(server, host) for host in OWN} == dict.fromkeys(OWN, 200)
    assert {host: status_for(server, host) for host in FOREIGN} == dict.fromkeys(FOREIGN, 403)
    for path in ("/", "/health", "/metrics", "/docs"):
        assert status_for(server, "other.example", path) == 403
    reply = server.http.post("/v1/completions", json={"prompt": "a"}, headers={"host": "a.example"})
    assert reply.status_code == 403 and "--allowed-hosts" in reply.json()["error"]["message"]


def test_allowed_hosts_adds_names(tiny):
    with serve_thread(tiny, allowed_hosts=["LLM.example:443, *.lan", "box"]) as server:
        for host in ("llm.example", "llm.example.:8000", "a.b.lan", "box:1", "localhost"):
            assert status_for(server, host) == 200
        for host in ("a.llm.example", "lan", "box.example"):
            assert status_for(server, host) == 403
    with pytest.raises(OptionError, match="allowed_hosts takes names"):
        ServerConfig(allowed_hosts=["https://llm.example"])


def test_a_server_with_a_key_answers_to_any_name(tiny):
    with serve_thread(tiny, api_key=["a"], allowed_origins=["https://app.example"]) as server:
        assert status_for(server, "other.example", authorization="Bearer a") == 200
        refusal = server.http.post("/tokenize", json={}, headers={"origin": "https://app.example"})
        assert refusal.status_code == 401 and "access-control-allow-origin" in refusal.headers


@pytest.mark.parametrize("value", ["[]", '""', '" "', '[""]', '[a, ""]', "", "null", "~", "[~]"])
def test_an_empty_key_in_yaml_is_an_error(tmp_path, monkeypatch, capsys, value):
    monkeypatch.setenv("FORERUN_API_KEY", "sesame")
    (tmp_path / "c.yaml").write_text(f"api-key: {value}\n")
    assert main(["serve", "./no-model", "--port", "0", "--config", str(tmp_path / "c.yaml")]) == 1
    error = capsys.readouterr().err
    assert "key is empty" in error or "api_key has no value" in error


@pytest.mark.parametrize("variable", KEY_VARIABLES)
@pytest.mark.parametrize("value", ["", " \n"])
def test_an_empty_key_in_the_environment_is_an_error(monkeypatch, variable, value):
    monkeypatch.delenv("FORERUN_API_KEY", raising=False)
    monkeypatch.setenv("VLLM_API_KEY", "sesame")
    monkeypatch.setenv(variable, value)
    with pytest.raises(OptionError, match=f"key is empty.*{variable}"):
        ServerConfig()
    assert ServerConfig(api_key=["given"]).api_key == ["given"]


@pytest.mark.parametrize("stream", [False, True])
def test_keys_and_salts_share_no_cached_prefix(tiny, stream):
    def cached(key, **fields):
        options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
        reply = server.client(api_key=key).chat.completions.create(
            model=tiny,
            messages=[{"role": "user", "content": "a secret " * 20}],
            max_tokens=1,
            extra_body=fields,
            **options,
        )
        return (list(reply)[-1] if stream else reply).usage.prompt_tokens_details.cached_tokens

    with serve_thread(tiny, api_key=["a", "b"]) as server:
        server.turnstile.allow()
        askers = [("a", {}), ("b", {}), ("a", {"cache_salt": "x"}), ("b", {"cache_salt": "x"})]
        assert [cached(key, **fields) for key, fields in askers] == [0] * 4
        assert all(cached(key, **fields) > 0 for key, fields in askers)


def test_keys_share_no_learnt_drafts(tiny):
    def accepted(key):
        reply = server.client(api_key=key).completions.create(
            model=tiny, prompt="a secret", max_tokens=64, temperature=1, seed=0
        )
        return reply.metrics["speculative_decoding"]["num_accepted_draft_tokens"]

    drafting = {"speculative_model": "[ngram]", "num_speculative_tokens": 4, "share_drafts": True}
    with serve_thread(tiny, drafting, api_key=["a", "b"]) as server:
        server.turnstile.allow()
        unaided = accepted("a")
        assert accepted("a") > unaided + 10
        assert accepted("b") == unaided
