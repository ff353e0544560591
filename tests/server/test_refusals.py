"""Bad requests get a 4xx in OpenAI's shape that names the cause, and harm nothing."""

import pytest

from forerun.server.http import json_body
from support.servers import serve_thread

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
VALID = {
    COMPLETE: {"prompt": "a"},
    CHAT: {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1},
    "/v1/embeddings": {"input": "a"},
    "/tokenize": {},
    "/detokenize": {},
}
JSON = {"content-type": "application/json"}
TOOL = {"type": "function", "function": {"name": "add"}}
IMAGE = {"type": "image_url", "image_url": {"url": "picture.png"}}


def required(parameters):
    function = {"name": "add", "parameters": parameters}
    return {
        "tools": [{"function": function}],
        "tool_choice": "required",
        "truncate_prompt_tokens": 9,
    }


def assert_refused(response, status, words):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    assert words in error["message"] and len(error["message"]) < 500


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        (COMPLETE, {"prompt": ""}, "empty"),
        (COMPLETE, {"prompt": []}, "empty"),
        (COMPLETE, {"prompt": [[]]}, "empty"),
        (COMPLETE, {"prompt": None}, "prompt"),
        (COMPLETE, {"prompt": ["a", 1]}, "prompt"),
        (COMPLETE, {"prompt": [300]}, "outside the vocabulary"),
        (COMPLETE, {"prompt": [-1]}, "outside the vocabulary"),
        (COMPLETE, {"prompt": "a" * 10**6, "stream": True}, "too long"),
        (COMPLETE, {"prompt": ["a"] * 2049}, "--max-prompts"),
        (COMPLETE, {"prompt": ["a"] * 100, "n": 100}, "--max-queued"),
        (COMPLETE, {"stop_token_ids": [1] * 40_000}, "--max-body-items"),
        (CHAT, {"messages": [{"role": "user"}] * 20_000}, "--max-body-items"),
        (COMPLETE, {"prompt": [[1]] * 40_000}, "--max-body-items"),
        (COMPLETE, {"prompt": [1] * 40_000}, "too long"),
        (COMPLETE, {"prompt": 5}, "prompt is not valid: input should be a valid string or a valid"),
        (COMPLETE, {"n": 129}, "--max-n"),
        (COMPLETE, {"best_of": 129}, "--max-n"),
        (COMPLETE, {"n": 0}, "n must be"),
        (COMPLETE, {"n": 2, "best_of": 1}, "best_of"),
        (COMPLETE, {"logprobs": 21}, "max_logprobs"),
        (COMPLETE, {"stop": ["a"] * 65}, "--max-stop-strings"),
        (COMPLETE, {"stop": "a" * 257}, "--max-stop-length"),
        (COMPLETE, {"bad_words": ["a"] * 513}, "--max-bad-words"),
        (COMPLETE, {"temperature": -1}, "temperature"),
        (COMPLETE, {"temperature": "hot"}, "temperature"),
        (COMPLETE, {"max_tokens": 10**50}, "max_tokens"),
        (COMPLETE, {"logit_bias": {"red": 1}}, "logit_bias"),
        (COMPLETE, {"allowed_token_ids": [0], "min_tokens": 1}, "No token can be sampled"),
        (COMPLETE, {"temprature": 0}, "did you mean 'temperature'"),
        (COMPLETE, {"suffix": "b"}, "suffix"),
        (COMPLETE, {"use_beam_search": True}, "use_beam_search"),
        (COMPLETE, {"guided_json": {"uniqueItems": True}, "stream": True}, "uniqueItems"),
        (COMPLETE, {"guided_regex": "a", "structured_outputs": {"regex": "b"}}, "given twice"),
        (CHAT, {"guided_regex": "a", "response_format": {"type": "json_object"}}, "exactly one"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "json_schema.schema"),
        (CHAT, {"response_format": {"type": "structural_tag"}}, "response_format.type"),
        (CHAT, {"tools": [TOOL, TOOL]}, "same name"),
        (CHAT, {"tools": [{"function": {"name": 'a"b'}}]}, "tools.0.function.name"),
        (CHAT, {"tools": [{"type": "web_search"}]}, "tools.0"),
        (CHAT, {"tool_choice": "required"}, "needs tools"),
        (CHAT, {"tools": [TOOL], "tool_choice": "any"}, "tool_choice"),
        (CHAT, {"tools": [TOOL], "tool_choice": {"function": {"name": "sub"}}}, "names sub"),
        (CHAT, required({"type": "array"}), "add: The schema's keyword type"),
        (CHAT, required({"properties": {"a": {"uniqueItems": True}}}), "uniqueItems"),
        (CHAT, {"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "tool_calls.0.function"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "--chat-template"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "cannot set chat_template"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"content": "a"}]}, "messages.0.role"),
        (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "content.0.type is"),
        (CHAT, {"top_logprobs": 2}, "logprobs set to true"),
        (CHAT, {"continue_final_message": True, "add_generation_prompt": True}, "continue_final"),
        ("/v1/embeddings", {"dimensions": 10**6}, "dimensions"),
        ("/v1/embeddings", {"input": [5] * 257}, "too long"),
        ("/tokenize", {}, "prompt or messages"),
        ("/detokenize", {"tokens": [2**70]}, "outside the vocabulary"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_fields(server, path, fields, words):
    assert_refused(server.http.post(path, json=VALID[path] | fields), 400, words)
    assert server.complete(prompt="a")["usage"]["completion_tokens"] == 16


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"null",
        b"[]",
        b'{"prompt": "a"',
        b'{"prompt": "a", "temperature": NaN}',
        b'{"prompt": "a", "top_p": -Infinity}',
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "a", "stop": "\\udc00"}',
        b'{"prompt": "\xff"}',
        b"[" * 100_000,
        b'{"prompt": "a", "seed": ' + b"9" * 10_000 + b"}",
    ],
    ids=lambda body: ascii(body[:40]),
)
def test_bad_json(server, body):
    assert_refused(server.http.post(COMPLETE, content=body, headers=JSON), 400, "JSON")


def test_other_statuses(server):
    http = server.http
    assert_refused(http.post(COMPLETE, json={"prompt": "a", "model": "gpt"}), 404, "'gpt'")
    assert_refused(http.get("/v1/nothing"), 404, "Not Found")
    assert_refused(http.get(COMPLETE), 405, "Not Allowed")
    assert_refused(http.post(COMPLETE, data={"prompt": "a"}), 415, "application/json")
    chunks = (b" " * 2**20 for _ in range(9))
    assert_refused(http.post(COMPLETE, content=chunks, headers=JSON), 413, "--max-body-bytes")


def test_a_large_body_is_refused_before_it_is_sent(server):
    with server.send_raw(f"Content-Length: {10**12}") as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_fields_that_change_nothing_are_accepted(server):
    idle = {"user": "u", "tools": [], "tool_choice": "none", "response_format": {"type": "text"}}
    nulls = dict.fromkeys(["stop", "n", "logit_bias", "suffix", "stream", "future_field"])
    body = VALID[CHAT] | {"seed": 1}
    assert (
        server.post(CHAT, **body, **idle, **nulls)["choices"]
        == server.post(CHAT, **body)["choices"]
    )
    marked = server.http.post(COMPLETE, content=b'\xef\xbb\xbf{"prompt": "a"}', headers=JSON)
    assert marked.status_code == 200


@pytest.mark.parametrize("value", [b"[]", b"{}", b'""', b'["\\\\"]', b'{"\\"":1}'])
def test_a_body_of_tiny_values_is_refused_without_being_parsed(tiny, monkeypatch, value):
    body = b'{"prompt": [' + b",".join([value] * 500) + b"]}"
    with serve_thread(tiny, max_body_items=100) as server:
        monkeypatch.setattr(json_body, "pydantic_core", None)
        response = server.http.post(COMPLETE, content=body, headers=JSON)
    assert_refused(response, 400, "--max-body-items")


def test_brackets_and_quotes_in_a_text_are_not_values(server):
    assert server.post("/tokenize", prompt='["\\", {\\\\"' * 40_000)["count"] > 40_000


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_is_too_long_has_openais_code(server, stream):
    long_chat = {"messages": [{"role": "user", "content": "1" * 300}]}
    for path, body in [(COMPLETE, {"prompt": [5] * 300}), (CHAT, long_chat)]:
        response = server.http.post(path, json=body | {"stream": stream})
        assert_refused(response, 400, "This model's maximum context length is 256 tokens")
        assert response.json()["error"]["code"] == "context_length_exceeded"
