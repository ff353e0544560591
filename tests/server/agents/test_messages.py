"""/v1/messages, as Anthropic's client and Claude Code use it."""

import json
import re

import anthropic
import pytest

from support.agents import PATH_SCHEMA, anthropic_client, call, input_tokens, message

READ = {"name": "read", "description": "Reads.", "input_schema": PATH_SCHEMA}
ASK = [{"role": "user", "content": "Read."}]
CACHED = {"cache_control": {"type": "ephemeral"}}


def text(value):
    return {"type": "text", "text": value}


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_thinking_text_and_calls_go_round(served, display):
    said = f"<think>Hm.</think>Both.\n{call('read', path='a')}\n{call('read', path='b')}"
    served.script(said)
    options = {"tools": [READ], "thinking": {"type": "adaptive", "display": display}}
    reply = message(served, messages=ASK, **options)
    thought, words, one, two = reply.content
    assert thought.thinking == ("" if display == "omitted" else "Hm.") and thought.signature
    assert (words.text, one.input, two.input) == ("Both.", {"path": "a"}, {"path": "b"})
    assert reply.stop_reason == "tool_use" and one.id != two.id

    results = [
        text("Go on."),
        {"type": "tool_result", "tool_use_id": one.id, "content": [text("A"), {"type": "image"}]},
        {"type": "tool_result", "tool_use_id": two.id, "content": "No file.", "is_error": True},
    ]
    answer = {"role": "assistant", "content": reply.to_dict()["content"]}
    history = [*ASK, answer, {"role": "user", "content": results}]
    served.script("Done.")
    last = message(served, messages=history, **options)
    assert last.stop_reason == "end_turn"
    assert served.request.prompt.partition(";")[2] == (
        f"user:Read.|assistant:<think>Hm.</think>Both.{call('read', path='a')}"
        f"{call('read', path='b')}|tool{one.id}:A\n[Content of the type image is left out, since "
        f"this model reads only text.]|tool{two.id}:Error: No file.|user:Go on.|assistant:"
    )
    counted = anthropic_client(served).messages.count_tokens(
        model="tiny", messages=history, **options
    )
    assert counted.input_tokens == input_tokens(last) == len(served.request.prompt_token_ids)


@pytest.mark.parametrize("stream", [False, True])
def test_the_clients_tool_runner(served, stream):
    @anthropic.beta_tool
    def shout(word: str) -> str:
        """Shouts."""
        return word.upper()

    served.script(call("shout", word="hey"), "Done.")
    runner = anthropic_client(served).beta.messages.tool_runner(
        model="tiny", max_tokens=200, messages=ASK, tools=[shout], stream=stream
    )
    assert runner.until_done().content[0].text == "Done."
    assert served.request.prompt.endswith(":HEY|assistant:")


def test_claude_codes_requests_hit_the_cache(served):
    def ask(stamp):
        header = text(f"x-anthropic-billing-header: cc_version=2.1.{stamp}; cch={stamp};")
        return message(
            served,
            model="claude-haiku-4-5",
            system=[header, text("0123456789" * 20) | CACHED],
            messages=[*ASK, {"role": "system", "content": [text("Late.")]}],
            tools=[{"type": "web_search_20250305", "name": "web_search"}],
            max_tokens=64000,
            metadata={"user_id": stamp},
            context_management={"edits": [{"type": "clear_thinking_20251015"}]},
            output_config={"effort": "high"},
        )

    assert ask("a1").usage.cache_read_input_tokens == 0
    assert ask("b2").usage.cache_read_input_tokens >= 200
    assert served.request.prompt == f"system:{'0123456789' * 20}|user:Read.|system:Late.|assistant:"


def test_no_tokens_only_fill_the_cache(served):
    system = "9876543210" * 10
    reply = message(served, system=system, messages=ASK, max_tokens=0)
    assert (reply.content, reply.stop_reason, reply.usage.output_tokens) == ([], "max_tokens", 0)
    assert message(served, system=system, messages=ASK).usage.cache_read_input_tokens >= 96


def test_a_prefill_is_continued(served):
    reply = message(served, messages=[*ASK, *ASK, {"role": "assistant", "content": "It is"}])
    assert served.request.prompt == "user:Read.\nRead.|assistant:It is"
    assert reply.content[0].text == "Done."


def test_stop_reasons(served):
    served.script("0123456789" * 3)
    reply = message(served, messages=ASK, stop_sequences=["45"])
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "45")
    assert reply.content[0].text == "0123"
    assert message(served, messages=ASK, max_tokens=3).stop_reason == "max_tokens"
    full = message(served, messages=[{"role": "user", "content": "0" * 2020}])
    assert full.stop_reason == "model_context_window_exceeded"


def test_half_a_call_has_no_arguments(served):
    served.script(call("read", path="0123456789" * 9))
    reply = message(served, messages=ASK, tools=[READ], tool_choice={"type": "any"}, max_tokens=80)
    assert (reply.stop_reason, reply.content[-1].input) == ("max_tokens", {})


def test_a_forced_tool_a_schema_and_a_budget(served):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    tools = [READ, {"name": "vote", "input_schema": schema}]
    off = {"messages": ASK, "thinking": {"type": "disabled"}}
    [made] = message(
        served, **off, tools=tools, tool_choice={"type": "tool", "name": "vote"}
    ).content
    assert made.name == "vote" and isinstance(made.input["ok"], bool)
    form = {"type": "json_schema", "schema": schema | {"additionalProperties": False}}
    [said] = message(served, **off, output_config={"format": form}).content
    assert isinstance(json.loads(said.text)["ok"], bool)
    message(served, messages=ASK, thinking={"type": "enabled", "budget_tokens": 7})
    assert served.request.params.thinking_token_budget == 7


def test_a_full_context_is_refused_in_anthropics_words(served):
    messages = anthropic_client(served).messages
    long = {"model": "tiny", "messages": [{"role": "user", "content": "0" * 3000}]}
    with pytest.raises(anthropic.BadRequestError) as refusal:
        messages.create(**long, max_tokens=1, stream=True)
    counts = re.search(r"prompt is too long: (\d+) tokens > (\d+) maximum", refusal.value.message)
    assert counts.groups() == (str(messages.count_tokens(**long).input_tokens), "2047")


def test_either_header_carries_a_key_and_errors_have_anthropics_shape(served):
    def status(**options):
        options = {"json": {"messages": ASK, "max_tokens": 1}} | options
        reply = served.http.post("/v1/messages", **options)
        if reply.is_error:
            return anthropic.types.ErrorResponse.model_validate(reply.json()).error.type
        return reply.status_code

    assert status(headers={"authorization": "Bearer other", "x-api-key": "two"}) == 200
    assert status(headers={"x-api-key": "other"}) == 200
    assert status(headers={"authorization": "", "x-api-key": "other"}) == "authentication_error"
    assert status(json={"model": "other", "messages": ASK, "max_tokens": 1}) == "not_found_error"
    assert status(json=None, content=b"{") == "invalid_request_error"
    [model] = anthropic_client(served).models.list()
    assert anthropic.types.ModelInfo.model_validate(model.to_dict()).id == "tiny"


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"messages": []}, "at least one message"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages.0.role"),
        ({"messages": [{"role": "user"}]}, "messages.0.content"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "only text"),
        ({"messages": [{"role": "user", "content": [{"type": "tool_result"}]}]}, "tool_use_id"),
        ({"tools": [{"input_schema": {}}]}, "tools.0.name"),
        ({"tools": [READ], "tool_choice": {"type": "tool", "name": "x"}}, "not in tools"),
        ({"stop_sequences": ["a"] * 65}, "--max-stop-strings"),
    ],
)
def test_bad_requests_are_refused_by_name(served, body, named):
    reply = served.http.post("/v1/messages", json={"messages": ASK, "max_tokens": 1} | body)
    assert reply.status_code == 400 and reply.json()["type"] == "error"
    assert named in reply.json()["error"]["message"]
