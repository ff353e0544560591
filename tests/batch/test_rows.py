"""A row means what the same request means on the server, and keeps the user's columns."""

import functools
import http.server
import json
import threading

import pytest
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion

from support.models import CHAT_TEMPLATE
from support.runs import answer, greedy, plain
from support.scripted import write_tagged_llama
from support.servers import serve_thread

ASK = [{"role": "user", "content": "red fox"}]
TEMPLATE = "{% for t in tools or [] %}<tool_call>{{ t.function.name }}{% endfor %}{{ word }}"
TEMPLATE += CHAT_TEMPLATE + "{% if enable_thinking %}<think>{% endif %}"
SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}
SCHEMA["additionalProperties"] = False
TOOLS = [{"type": "function", "function": {"name": "pick", "parameters": SCHEMA}}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tagged")
    write_tagged_llama(folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return str(folder)


@pytest.fixture(scope="module")
def server(model):
    with serve_thread(model, {"task": "embed"}) as endpoint:
        endpoint.turnstile.allow()
        yield endpoint


def generate(job, rows, *flags, status=0):
    job.write(rows)
    words = ["generate", job.model, "--input", job.input, "--max-tokens", 6, *flags]
    job.command(*words, status=status)
    return [json.loads(line) for line in job.printed.out.splitlines()]


def test_options_mean_what_they_mean_on_the_server(job, model, server):
    options = [
        {"guided_choice": ["yes", "no"]},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
        {"max_completion_tokens": 2},
        {"max_new_tokens": 3},
        {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 99},
        {"chat_template_kwargs": {"word": "blue"}},
        {"enable_thinking": True},
        {"temperature": 1.5, "seed": 3},
    ]
    job.model = model
    *lines, unchanged = generate(job, [*({"messages": ASK} | own for own in options), "red fox"])
    for own, line in zip(options, lines, strict=True):
        body = {"messages": ASK, "temperature": 0, "return_token_ids": True} | own
        body |= {} if any(name.startswith("max_") for name in own) else {"max_tokens": 6}
        [choice] = server.post("/v1/chat/completions", **body)["choices"]
        assert line["outputs"][0]["token_ids"] == choice["token_ids"]
        assert choice["token_ids"] != unchanged["outputs"][0]["token_ids"], own
        assert line["text"] == (choice["message"]["content"] or "")
        assert line.get("reasoning") == choice["message"].get("reasoning")
    assert lines[4]["tool_calls"][0]["function"]["name"] == "pick" and lines[6]["reasoning"]


def test_what_cannot_be_honoured_is_that_rows_error(job):
    faults = [
        ({"use_beam_search": True}, "use_beam_search"),
        ({"max_token": 3}, "did you mean 'max_tokens'"),
        ({"temprature": 0.5}, "did you mean 'temperature'"),
        ({"topP": 0.5}, "did you mean 'top_p'"),
        ({"guided_choices": ["a"]}, "did you mean 'guided_choice'"),
        ({"tools": TOOLS}, "only to a prompt in the chat template"),
    ]
    lines = generate(job, [{"prompt": "a"} | own for own, _ in faults], "--raw", status=1)
    for (own, message), line in zip(faults, lines, strict=True):
        assert message in line["error"] and own.items() <= line.items()


def test_the_users_columns_pass_through_and_change_nothing(job):
    words = """id label type user name model metadata priority stream audio suffix options format
        reasoning thinking regex grammar tools documents echo top top_n step speed seeds tool topic
        message prompts prompt_id predictions n_tokens in_tokens temperature_c Model request_id"""
    rows = [
        {"prompt": "red", "messages": None, "max_tokens": None}
        | dict.fromkeys(words.split(), value)
        for value in ("json", 3, ["é"], {"a": 2**70})
    ]
    rows.append({"prompt": "red", "logprob": -1.5, "prediction": 1, "temperatures": [1]})
    *lines, bare = generate(job, [*rows, {"prompt": "red"}])
    for row, line in zip(rows, lines, strict=True):
        assert list(line.items())[:-2] == list(row.items())
        assert line["outputs"][0]["token_ids"] == bare["outputs"][0]["token_ids"]


def test_our_key_gives_way_to_a_column_of_the_same_name(job):
    rows = [{"prompt": "red", "text": "source", "outputs": None}, {"error": "mine"}, "red"]
    clash, failed, free = generate(job, rows, status=1)
    assert clash.items() >= rows[0].items() and clash["forerun_text"] == free["text"]
    assert clash["forerun_outputs"][0]["text"] == free["text"]
    assert failed["error"] == "mine" and "line 2" in failed["forerun_error"]


def test_logprobs_in_either_spelling(job):
    spellings = [{"logprobs": 2}, {"logprobs": True, "top_logprobs": 2}]
    rows = [{"prompt": "red fox", "prompt_logprobs": 0} | own for own in spellings]
    expected = answer(plain(job.model), "red fox", greedy(logprobs=2, max_tokens=1)).logprobs[0]
    for line in generate(job, rows, "--raw"):
        assert list(line["outputs"][0]["logprobs"][0]) == list(map(str, expected))
        assert line["prompt_scores"][0] is None and len(line["prompt_scores"][1]) == 1
    assert all(len(line["outputs"][0]["logprobs"][0]) == 2 for line in generate(job, rows))


def request(name, url, **body):
    return {"custom_id": name, "method": "POST", "url": f"/v1/{url}", "body": body}


def run_batch(job, *flags, status=0):
    job.command(
        "run-batch", "-i", job.input, "-o", job.output, "--model", job.model, *flags, status=status
    )
    return job.lines()


def test_openais_format_gets_the_servers_replies(job, model, server):
    job.model = model
    rows = [
        request("a", "chat/completions", model=model, messages=ASK, max_tokens=9, seed=1, n=2),
        request("b", "completions", prompt=["red", "blue"], temperature=0, logprobs=1),
        request("c", "embeddings", input=["red", "blue"]) | {"id": 7, "label": "mine"},
    ]
    job.write(rows)
    lines = run_batch(job, "--task", "embed", "--output-tmp-dir", "x", "--max-log-len", 5)
    kinds = (ChatCompletion, "choices"), (Completion, "choices"), (CreateEmbeddingResponse, "data")
    for row, line, (kind, key) in zip(rows, lines, kinds, strict=True):
        assert (line["custom_id"], line["error"]) == (row["custom_id"], None)
        assert line["response"]["status_code"] == 200
        kind.model_validate(line["response"]["body"])
        assert line["response"]["body"][key] == server.post(row["url"], **row["body"])[key]
    assert (lines[2]["input_id"], lines[2]["label"]) == (7, "mine")


def test_a_bad_request_costs_that_row(job):
    faults = [
        (b"{", 400, "not valid JSON"),
        ({"prompt": "a"}, 400, "custom_id"),
        (request("a", "score"), 400, "url must be"),
        (request("b", "completions", prompt="a") | {"method": "GET"}, 400, "POST"),
        (request("c", "completions", prompt="a", stream=True), 400, "stream"),
        (request("d", "completions", prompt="a", model="other"), 404, "does not exist"),
        (request("e", "completions", prompt="a", max_token=3), 400, "max_tokens"),
        (request("f", "completions", prompt=["a", "a b " * 900]), 400, "context length"),
    ]
    job.write([*(row for row, _, _ in faults), request("good", "completions", prompt="a")])
    *failed, good = run_batch(job, status=1)
    for number, (line, (_, status, text)) in enumerate(zip(failed, faults, strict=True), 1):
        assert line["response"]["status_code"] == status
        assert text in line["error"]["message"] and f"line {number}" in line["error"]["message"]
    assert failed[-1]["error"]["code"] == "context_length_exceeded" and good["error"] is None


def test_a_resumed_seeded_job_equals_an_unbroken_one(job):
    def texts():
        return [line["response"]["body"]["choices"][0]["text"] for line in job.lines()]

    job.write([request(str(n), "completions", prompt="a", temperature=5) for n in range(5)])
    run_batch(job, "--seed", 1)
    unbroken = texts()
    job.output.write_bytes(b"".join(job.output.read_bytes().splitlines(keepends=True)[1:4])[:-9])
    run_batch(job, "--seed", 1)
    assert texts() == unbroken and len(set(unbroken)) == 5 and len(job.requests) == 3
    job.write([request(str(n), "completions", prompt="b") for n in range(5)])
    run_batch(job, "--seed", 1, status=1)
    assert "--force" in job.printed.err and texts() == unbroken


def test_the_input_may_be_a_url(job, monkeypatch):
    job.write([request("a", "completions", prompt="a")])
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=job.input.parent)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as files:
        threading.Thread(target=files.handle_request, daemon=True).start()
        job.input = f"http://127.0.0.1:{files.server_port}/in.jsonl"
        assert [line["custom_id"] for line in run_batch(job)] == ["a"]


def test_other_spellings_of_a_row(job):
    older = {"prompt": "red", "guided_decoding": {"choice": ["yes"]}}
    request = {"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "red"}}
    rows = [{"messages": ASK}, {"prompt": ASK}, older, request]
    usual, listed, guided, refused = generate(job, rows, status=1)
    assert listed["outputs"][0]["token_ids"] == usual["outputs"][0]["token_ids"]
    assert listed["prompt"] == ASK and guided["text"] == "yes"
    assert "forerun run-batch" in refused["error"]
