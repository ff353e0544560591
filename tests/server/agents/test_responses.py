"""/v1/responses, as OpenAI's client and Codex CLI use it."""

import json
import re

import openai
import pydantic
import pytest
from openai.types.responses import ResponseItemList

from forerun.server.protocols.responses.store import ResponseStore
from support.agents import PATH_SCHEMA, call, respond, stream, text_of

READ = {"type": "function", "name": "read", "parameters": PATH_SCHEMA, "strict": False}
LARK = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin" /(.|\\n)+/'}
PATCH = {"type": "custom", "name": "apply_patch", "description": "Edits.", "format": LARK}


def user(content):
    return {"role": "user", "content": content}


@pytest.fixture
def responses(served):
    return served.client(api_key="one").responses


def test_reasoning_text_and_calls_come_in_order(served):
    served.script(f"<think>Hm.</think>Both.\n{call('read', path='a')}\n{call('read', path='b')}")
    reply = respond(served, input="Read.", instructions="Be brief.", tools=[READ])
    assert [(item.type, text_of(item)) for item in reply.output] == [
        ("reasoning", "Hm."),
        ("message", "Both."),
        ("function_call", '{"path": "a"}'),
        ("function_call", '{"path": "b"}'),
    ]
    assert len({item.id for item in reply.output}) == 4
    assert served.request.prompt.endswith(";system:Be brief.|user:Read.|assistant:")
    assert reply.usage.input_tokens == len(served.request.prompt_token_ids)
    assert reply.usage.output_tokens_details.reasoning_tokens == 3
    again = respond(served, input="Read.", instructions="Be brief.", tools=[READ])
    assert 0 < again.usage.input_tokens_details.cached_tokens < again.usage.input_tokens


def test_a_tool_loop_is_the_same_stored_referred_to_and_sent_whole(served, responses):
    served.script(f"<think>Hm.</think>{call('read', path='a')}")
    include = ["reasoning.encrypted_content"]
    first = respond(served, input="Read.", instructions="Old.", tools=[READ], include=include)
    thought, made = (item.to_dict() for item in first.output)
    result = {"type": "function_call_output", "call_id": made["call_id"], "output": "A"}
    references = [{"type": "item_reference", "id": thought["id"]}, {"id": made["id"]}]
    served.script("Done.")
    for options in (
        {"input": [result], "previous_response_id": first.id},
        {"input": [user("Read."), thought, made, result]},
        {"input": [user("Read."), thought | {"content": None}, made, result]},
        {"input": [user("Read."), *references, result]},
    ):
        last = responses.create(model="tiny", tools=[READ], **options)
        assert last.output_text == "Done."
        assert served.request.prompt.partition(";")[2] == (
            f"user:Read.|assistant:<think>Hm.</think>{call('read', path='a')}|"
            f"tool{made['call_id']}:A|assistant:"
        )
        count = responses.input_tokens.count(model="tiny", tools=[READ], **options)
        assert count.input_tokens == last.usage.input_tokens


def test_retrieve_list_and_delete_keep_to_one_key(served, responses):
    first = responses.create(model="tiny", input="One.", metadata={"a": "b"})
    second = responses.create(model="tiny", input="Two.", previous_response_id=first.id)
    assert responses.retrieve(first.id) == first and first.metadata == {"a": "b"}
    listed = responses.input_items.list(second.id, order="asc", limit=2)
    assert list(map(text_of, listed)) == ["One.", "Done.", "Two."]
    ResponseItemList.model_validate(
        served.http.get(f"/v1/responses/{second.id}/input_items").json()
    )

    def assert_unknown(client, reply):
        for use in (client.retrieve, client.delete, client.input_items.list):
            with pytest.raises(openai.NotFoundError):
                use(reply.id)
        for options in (
            {"input": "a", "previous_response_id": reply.id},
            {"input": [{"type": "item_reference", "id": reply.output[0].id}]},
        ):
            with pytest.raises(openai.NotFoundError, match="is not stored"):
                client.create(model="tiny", stream=True, **options)

    assert_unknown(served.client(api_key="two").responses, first)
    assert_unknown(responses, responses.create(model="tiny", input="a", store=False))
    responses.delete(first.id)
    assert_unknown(responses, first)
    responses.create(model="tiny", input="Three.", previous_response_id=second.id)
    assert served.request.prompt.startswith("user:One.|assistant:Done.|user:Two.|assistant:Done.|")


def test_the_store_drops_the_oldest_of_its_largest_owner():
    store, entry = ResponseStore(40), {"response": b"12345", "input": b"12345"}
    for owner, id in ("ax", "b1", "b2", "b3"):
        assert store.put(owner, id, entry)
    assert store.get("b", "1", "input") and store.put("b", "4", entry)
    assert [id for id in "1234" if store.get("b", id, "input")] == ["1", "3", "4"]
    assert not store.put("b", "5", {"response": bytes(41)})
    assert store.get("a", "x", "response") and store.get("b", "4", "input")


def test_references_cannot_outgrow_a_body(served, responses, monkeypatch):
    reference = {"type": "item_reference", "id": responses.create(input="a").output[0].id}
    monkeypatch.setattr(served.service.config, "max_body_bytes", 5000)
    with pytest.raises(openai.BadRequestError, match="--max-body-bytes"):
        responses.create(input=[reference] * 50)


@pytest.mark.parametrize("key", ["input", "patch"])
def test_a_custom_tool_takes_free_text(served, key):
    text = '*** Begin\n+print("a\\n") é 🦊'
    served.script(call("apply_patch", **{key: text}))
    [made] = respond(served, input="Edit.", tools=[PATCH]).output
    assert (made.type, made.name, made.input) == ("custom_tool_call", "apply_patch", text)
    assert "*** Begin" in served.request.prompt
    result = {"type": "custom_tool_call_output", "call_id": made.call_id, "output": "Ok"}
    served.script("Done.")
    respond(served, input=[user("Edit."), made.to_dict(), result], tools=[PATCH])
    shown = re.search(r'"arguments": (.*)}\n', served.request.prompt)[1]
    assert json.loads(shown) == {"input": text}


def test_a_custom_tools_regex_is_enforced(served):
    format = {"type": "grammar", "syntax": "regex", "definition": r"\d{2}-[ab]"}
    tool = {"type": "custom", "name": "code"}
    options = {"tools": [tool | {"format": format}], "reasoning": {"effort": "none"}}
    [made] = respond(served, input="a", tool_choice=tool, **options).output
    assert re.fullmatch(r"\d{2}-[ab]", made.input)


def test_namespaces_and_loaded_tools(served, caplog):
    files = {"type": "namespace", "name": "mcp__files", "description": "Disk.", "tools": [READ]}
    search = {"type": "tool_search", "execution": "client", "parameters": PATH_SCHEMA}
    tools = [READ, search, {"type": "web_search"}]
    served.script(call("tool_search", path="disk"))
    [searched] = respond(served, input="a", tools=tools).output
    assert (searched.type, searched.arguments) == ("tool_search_call", {"path": "disk"})
    assert "web_search" not in served.request.prompt and "'web_search'" in caplog.text

    found = {"type": "tool_search_output", "call_id": searched.call_id, "tools": [files]}
    history = [user("a"), searched.to_dict(), found]
    served.script(call("mcp__files__read", path="a") + "\n" + call("read", path="b"))
    made = respond(served, input=history, tools=tools).output
    assert [(item.namespace, item.name) for item in made] == [
        ("mcp__files", "read"),
        (None, "read"),
    ]
    served.post("/v1/responses", input=[*history, made[0].to_dict()], tools=tools)
    assert call("mcp__files__read", path="a") in served.request.prompt


def test_what_codex_sends_beside_the_conversation(served):
    image = {"type": "input_image", "image_url": "data:image/png;base64,AA=="}
    items = [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "D"}]},
        user("Look."),
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "gAAAA"},
        {"type": "web_search_call", "status": "completed"},
        {"type": "function_call", "name": "view", "arguments": "", "call_id": "c"},
        {"type": "function_call_output", "call_id": "c", "output": [image]},
    ]
    extras = {"prompt_cache_key": "k", "client_metadata": {"a": "b"}, "store": False, "tools": []}
    respond(served, input=items, reasoning={"summary": "auto"}, text={"verbosity": "low"}, **extras)
    assert served.request.prompt.startswith(f"system:D|user:Look.|assistant:{call('view')}|toolc:[")
    assert "input_image is left out" in served.request.prompt


def test_a_format_is_enforced(responses):
    class Verdict(pydantic.BaseModel):
        is_right: bool

    assert isinstance(responses.parse(input="a", text_format=Verdict).output_parsed, Verdict)


def test_an_answer_that_is_cut_off_is_incomplete_and_can_go_on(served):
    served.script("0123456789")
    reply = respond(served, input="a", max_output_tokens=4)
    assert (reply.incomplete_details.reason, reply.output[0].status) == (
        "max_output_tokens",
        "incomplete",
    )
    served.post("/v1/responses", previous_response_id=reply.id, max_output_tokens=10**6)
    assert served.request.prompt == "user:a|assistant:0123"


def test_logprobs_are_those_of_the_text_alone(served):
    served.script("<think>k é</think>\n\nk é!")
    [_, said] = respond(served, input="a", top_logprobs=2).output
    entries = said.content[0].logprobs
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == "k é!"
    assert all(len(entry.top_logprobs) == 2 for entry in entries)


def test_a_full_context_fails_as_codex_expects_or_is_truncated(served, responses):
    turns = [user("0" * 1500), {"role": "assistant", "content": "1" * 1500}, user("Last.")]
    with pytest.raises(openai.BadRequestError) as refusal:
        responses.create(input=turns)
    assert refusal.value.code == "context_length_exceeded"
    failed = stream(served, "/v1/responses", input=turns)[-1]
    assert failed["type"] == "response.failed"
    assert failed["response"]["error"]["code"] == "context_length_exceeded"
    with pytest.raises(openai.APIError, match="maximum context length"):
        list(responses.create(input=turns, stream=True))
    responses.create(input=turns, instructions="Kept.", truncation="auto")
    assert served.request.prompt == "system:Kept.|user:Last.|assistant:"


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"input": []}, "input is empty"),
        ({"input": [user([{"type": "input_image"}])]}, "input.0.content.0.type"),
        ({"input": [user([{"type": "input_text", "text": 1}])]}, "input.0.content.0.text"),
        ({"input": [{"role": "tool", "content": "a"}]}, "input.0.role"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input.0.call_id"),
        ({"input": [{"x": [0] * 40000}]}, "--max-body-items"),
        ({"tools": [READ, READ | {"name": "a<b"}]}, "tools.1.name"),
        ({"tools": [READ, READ]}, "same name"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice.type"),
        ({"text": {"format": {"type": "json_schema"}}}, "needs a schema"),
        ({"background": True}, "background"),
        ({"n": 2}, "n is not supported"),
        ({"instruction": "a"}, "did you mean 'instructions'"),
    ],
)
def test_bad_requests_are_refused_by_name(served, body, named):
    reply = served.http.post("/v1/responses", json={"input": "a"} | body)
    assert reply.status_code == 400 and named in reply.json()["error"]["message"]


def test_a_number_that_cannot_be_sent_back_is_refused(served):
    body = b'{"input": "a", "stream": true, "metadata": {"a": 1e999}}'
    headers = {"content-type": "application/json"}
    reply = served.http.post("/v1/responses", content=body, headers=headers)
    assert reply.status_code == 400 and "too large" in reply.text
