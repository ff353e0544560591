"""What holds for every protocol: the same tokens, signs of life, failures and cancellation."""

import itertools
import json

import anthropic
import openai
import pytest

from forerun.cli.main import main
from support.agents import PATH_SCHEMA, TEMPLATE, anthropic_client, named_events
from support.servers import serve_thread, wait_until

READ = {"name": "read", "description": "Reads."}
SYSTEM, ASK = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Read."}
RESULT = "red green <tool_call> red green"
SAMPLING = {"seed": 5, "temperature": 0.7, "top_k": 3, "ignore_eos": True}
FUNCTION = {"name": "read", "arguments": '{"path": "é"}'}
BODIES = {
    "/v1/chat/completions": {
        "max_tokens": 24,
        "tools": [{"type": "function", "function": READ | {"parameters": PATH_SCHEMA}}],
        "messages": [
            SYSTEM,
            ASK,
            {
                "role": "assistant",
                "reasoning": "Hm.",
                "content": "Yes.",
                "tool_calls": [{"id": "c", "type": "function", "function": FUNCTION}],
            },
            {"role": "tool", "tool_call_id": "c", "content": RESULT},
        ],
    },
    "/v1/responses": {
        "max_output_tokens": 24,
        "tools": [READ | {"type": "function", "parameters": PATH_SCHEMA}],
        "instructions": SYSTEM["content"],
        "input": [
            ASK,
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]},
            {"role": "assistant", "content": [{"type": "output_text", "text": "Yes."}]},
            {"type": "function_call", "call_id": "c", **FUNCTION},
            {"type": "function_call_output", "call_id": "c", "output": RESULT},
        ],
    },
    "/v1/messages": {
        "max_tokens": 24,
        "tools": [READ | {"input_schema": PATH_SCHEMA}],
        "system": SYSTEM["content"],
        "messages": [
            ASK,
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm.", "signature": "another's"},
                    {"type": "text", "text": "Yes."},
                    {"type": "tool_use", "id": "c", "name": "read", "input": {"path": "é"}},
                ],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "c", "content": RESULT}],
            },
        ],
    },
}


def texts(chat, response, message):
    return {
        chat["choices"][0]["message"]["content"],
        response["output"][0]["content"][0]["text"],
        message["content"][0]["text"],
    }


def test_one_conversation_gives_the_same_tokens_served_and_in_a_batch(tagged, tmp_path):
    drafter = {"speculative_model": tagged, "num_speculative_tokens": 3}
    with serve_thread(tagged, drafter, chat_template=TEMPLATE) as endpoint:
        requests, add = [], endpoint.engine.add
        endpoint.engine.add = lambda request: (requests.append(request), add(request))
        endpoint.turnstile.allow()
        replies = [endpoint.post(path, **body, **SAMPLING) for path, body in BODIES.items()]
        assert endpoint.metric("generation_tokens_total") == 3 * 24
    assert len({tuple(request.choices[0].sequence.tokens) for request in requests}) == 1
    for reply in replies:
        assert reply["metrics"]["speculative_decoding"]["num_accepted_draft_tokens"] > 0
    assert len(texts(*replies)) == 1

    rows = [{"custom_id": url, "url": url, "body": b | SAMPLING} for url, b in BODIES.items()]
    source, results = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\n".join(map(json.dumps, rows)))
    files = ["-i", str(source), "-o", str(results)]
    main(["run-batch", "--model", tagged, "--threads=1", "--chat-template", TEMPLATE, *files])
    lines = map(json.loads, results.read_bytes().splitlines())
    bodies = {line["custom_id"]: line["response"]["body"] for line in lines}
    assert texts(*(bodies[url] for url in BODIES)) == texts(*replies)


@pytest.mark.parametrize(
    ("path", "opening"),
    [
        ("/v1/responses", ["response.created", *["response.in_progress"] * 3]),
        ("/v1/messages", ["message_start", *["ping"] * 3]),
    ],
)
def test_a_long_prefill_shows_life_and_ends_when_its_client_leaves(served, path, opening):
    served.turnstile.hold_after(0)
    with served.http.stream("POST", path, json=BODIES[path] | {"stream": True}) as reply:
        events = itertools.islice(named_events(reply.iter_lines()), len(opening))
        assert [event["type"] for event in events] == opening
    wait_until(lambda: not served.unanswered)
    served.turnstile.allow()
    assert wait_until(lambda: served.request.choices[0].finish_reason) == "abort"


def test_a_failure_in_mid_stream_is_raised_by_each_client(served, monkeypatch):
    sample = served.engine.runner.backend.sample

    def failing(logits, metadata, count=1):
        if metadata.position >= 3:
            raise RuntimeError("broken")
        return sample(logits, metadata, count)

    monkeypatch.setattr(served.engine.runner.backend, "sample", failing)
    with pytest.raises(openai.APIError, match="This request failed"):
        list(served.client(api_key="one").responses.create(input="a", stream=True))
    messages = anthropic_client(served).messages
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        list(messages.create(model="tiny", messages=[ASK], max_tokens=9, stream=True))


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking_token_budget": 5},
        {"thinking": {"type": "enabled", "budget_tokens": 5}},
        {"reasoning": {"max_tokens": 5}},
    ],
)
def test_a_chats_thinking_budget_in_each_spelling(served, fields):
    served.post("/v1/chat/completions", messages=[ASK], **fields)
    assert served.request.params.thinking_token_budget == 5
