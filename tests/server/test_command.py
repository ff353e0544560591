"""`forerun serve`: its flags, its start and its end."""

import json
import signal
import socket
import ssl

import httpx
import openai
import pytest
import trustme

from forerun.cli.main import main
from support.models import CYCLE, write_llama
from support.runs import answer, greedy
from support.servers import PATIENCE, serve_process, wait_until

VLLM_LINES = [
    "--model {M} --host 127.0.0.1 --seed 42 -tp 1 --speculative_model {D} --use-v2-block-manager "
    "--num_speculative_tokens 5 --gpu_memory_utilization 0.8",
    "{M} --served-model-name chat --dtype auto --max-model-len 4096 --max-num-seqs 512 "
    "--disable-log-requests --speculative-model {D} --speculative-draft-tensor-parallel-size 1 "
    "--num-speculative-tokens 3 --speculative-disable-by-batch-size 4 "
    "--spec-decoding-acceptance-method typical_acceptance_sampler",
    "{M} --speculative-config "
    '{{"method":"ngram","num_speculative_tokens":4,"prompt_lookup_max":4}}',
]


@pytest.mark.parametrize("line", VLLM_LINES, ids=["underscores", "typical", "json"])
def test_vllms_command_lines(tmp_path, offline, line):
    model = write_llama(tmp_path, max_position_embeddings=4096)
    flags = line.format(M=model, D=model).split()
    # Two tokens alone, so that lookup finds repeats.
    options = {"allowed_token_ids": [70, 71], "max_tokens": 32}
    with serve_process(*flags, module=["forerun.entrypoints.openai.api_server"]) as server:
        client = server.client()
        name = client.models.list().data[0].id
        prompt = "A robot may not injure a human being"
        assert (
            len(client.completions.create(model=name, prompt=prompt, n=2, logprobs=3).choices) == 2
        )
        reply = server.complete(prompt=CYCLE, **options)
        assert reply["choices"][0]["text"] == answer(offline, CYCLE, greedy(**options)).text
        assert reply["metrics"]["speculative_decoding"]["num_accepted_draft_tokens"] > 0
        assert "robot" not in server.log() and "--host 0.0.0.0" in server.log()


@pytest.mark.parametrize("variable", ["FORERUN_API_KEY", "VLLM_API_KEY"])
def test_every_route_but_the_probes_needs_the_key(tiny, variable):
    with serve_process(tiny, environment={variable: "sesame"}) as server:
        paths = server.http.get("/openapi.json").json()["paths"]
        routes = [(method, path) for path in paths for method in paths[path]]
        for headers in ({}, {"authorization": "Bearer sesam"}, {"authorization": b"Bearer \xe9"}):
            answered = {
                path
                for method, path in routes
                if server.http.request(method, path, headers=headers).status_code != 401
            }
            assert answered == {"/health", "/metrics", "/version"}
        assert len(routes) > 10
        with pytest.raises(openai.AuthenticationError):
            server.client().completions.create(model=tiny, prompt="a")
        assert server.client(api_key="sesame").completions.create(model=tiny, prompt="a").choices
        assert "sesame" not in server.log()


def test_a_config_file_with_tls_cors_a_root_path_and_logged_prompts(tiny, tmp_path):
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    (tmp_path / "serve.yaml").write_text(
        f"model: {tiny}\nssl-certfile: {tmp_path / 'pem'}\nroot_path: /llm\napi-key: 0123\n"
        "max-model-len: 50\nmax-logprobs: 2\nenable-log-requests: true\n"
    )
    origin = "https://app.example"
    flags = ("--max-model-len", 60, "--allowed-origins", json.dumps([origin]))
    trust = ssl.create_default_context()
    authority.configure_trust(trust)
    with (
        serve_process("--config", tmp_path / "serve.yaml", *flags) as server,
        httpx.Client(base_url=server.url, verify=trust, trust_env=False) as http,
    ):
        assert server.url.startswith("https://")
        key = {"authorization": "Bearer 0123"}
        for prefix in ("", "/llm"):
            assert http.get(f"{prefix}/v1/capabilities").status_code == 401
            limits = http.get(f"{prefix}/v1/capabilities", headers=key).json()["limits"]
            assert (limits["max_model_len"], limits["max_logprobs"]) == (60, 2)
        assert "/llm/openapi.json" in http.get("/docs").text

        for asker, allowed in [(origin, origin), ("https://other.example", None)]:
            asking = {"origin": asker, "access-control-request-method": "POST"}
            response = http.options("/v1/completions", headers=asking)
            assert response.headers.get("access-control-allow-origin") == allowed

        http.post("/v1/completions", json={"prompt": "red\n\x1b[2J"}, headers=key)
        assert r"red\n\x1b[2J" in server.log()


@pytest.mark.parametrize("drain_seconds", [PATIENCE, 0])
def test_sigterm_drains_and_exits(tiny, drain_seconds):
    # One choice at a time, so that there is much left to do when the signal comes.
    flags = ("--shutdown-timeout", drain_seconds, "--max-num-seqs", 1, "--spec-tokens", 0)
    choices = 1 if drain_seconds else 128
    with serve_process(tiny, *flags) as server:
        stream = server.client().completions.create(
            model=tiny,
            prompt="a",
            n=choices,
            max_tokens=1000,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={"ignore_eos": True},
        )
        next(stream)
        server.process.send_signal(signal.SIGTERM)
        if drain_seconds:
            assert list(stream)[-1].usage.completion_tokens == 1000
        else:
            with pytest.raises(openai.APIError, match="shut down"):
                list(stream)
        wait_until(lambda: server.process.poll() is not None)
        assert server.process.returncode == 0 and "Traceback" not in server.log()


def test_vllms_server_flags_work_or_are_named_in_one_line(tiny):
    idle = ["--enable-auto-tool-choice", "-asc", "2", "--log-error-stack", "--async-scheduling"]
    flags = ["--tool-call-parser", "hermes", "--chat-template-content-format", "openai"]
    flags += ["--chat-template", "{{ mood }} {{ messages[0].content[0].text }}"]
    flags += ["--default-chat-template-kwargs", '{"mood": "calm"}', "--enable-force-include-usage"]
    flags += ["--return-tokens-as-token-ids", "--enable-log-requests", "--enable-log-outputs"]
    with serve_process(tiny, *idle, *flags) as server:
        messages = [{"role": "user", "content": "fox"}]
        *chunks, last = server.client().chat.completions.create(
            model=tiny, messages=messages, max_tokens=1, logprobs=True, stream=True
        )
        assert chunks[-1].choices[0].logprobs.content[0].token.startswith("token_id:")
        assert last.usage.completion_tokens == 1
        assert "prompt 'calm fox'" in server.log() and ": answer " in server.log()
        (line,) = [line for line in server.log().splitlines() if "nothing to do" in line]
    for name in ("auto_tool_choice", "api_server_count", "log_error_stack", "async_scheduling"):
        assert name in line


def test_a_busy_port_is_reported_before_the_model_loads(capsys):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        assert main(["serve", "./no-such-model", "--port", str(port)]) == 1
    assert f"Port {port} of 127.0.0.1 is in use" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--chat-template", "missing.jinja"], "Cannot read missing.jinja"),
        (["--chat-template", "{% for %}"], "not a valid Jinja template"),
        (["--ssl-certfile", "missing.pem"], "missing.pem"),
        (["--ssl-keyfile", "key.pem"], "ssl_certfile"),
        (["--api-key", ""], "key is empty"),
        (["--port", "70000"], "port must be"),
        (["--allowed-origins", "[*]"], "JSON list"),
        (["--tool-call-parser", "qwen_xml"], "qwen3_coder, qwen3_xml"),
        (["--reasoning-parser", "gpt_oss"], "openai_gptoss"),
        (["--prompt-adapters", "a=b", "c=d"], "prompt_adapters"),
        (["--middleware", "my.auth"], "middleware"),
        (["--headless"], "headless"),
        (["--trust-request-chat-template"], "--chat-template"),
        (["--tool-strict-level", "parameter"], "tool_strict_level"),
        (["--enable-log-outputs"], "enable_log_requests"),
        (["--uds", "missing/socket"], "--uds"),
        (["--config", "missing.yaml"], "Cannot read missing.yaml"),
    ],
)
def test_bad_options_are_reported_before_the_model_loads(capsys, flags, words):
    assert main(["serve", "./no-such-model", "--port", "0", *flags]) == 1
    assert words in capsys.readouterr().err
