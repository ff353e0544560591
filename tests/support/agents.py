"""Clients of the agents' protocols that check every reply and event against their SDK's types."""

import json

import anthropic
import pydantic
from openai.types.responses import Response, ResponseStreamEvent

from support.servers import PATIENCE

# Shows everything that a conversation holds, so that two prompts are equal only if all of it is.
TEMPLATE = (
    "{% for t in tools or [] %}{{ t | tojson }};{% endfor %}"
    "{% for m in messages %}{{ m.role }}{{ m.tool_call_id }}:"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    '{% for c in m.tool_calls or [] %}<tool_call>\n{"name": "{{ c.function.name }}", "arguments": '
    "{{ c.function.arguments | tojson }}}\n</tool_call>{% endfor %}|{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
PATH_SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}

_RESPONSE_EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
_MESSAGE_EVENT = pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent)


def call(name, /, **arguments):
    """A call as the model writes it."""
    written = json.dumps({"name": name, "arguments": arguments})
    return f"<tool_call>\n{written}\n</tool_call>"


def anthropic_client(endpoint, api_key="one"):
    return anthropic.Anthropic(
        base_url=endpoint.url, api_key=api_key, max_retries=0, timeout=PATIENCE
    )


def named_events(lines):
    """The data of a stream's events, each of which must be named for its type."""
    name = None
    for line in lines:
        if line.startswith("event: "):
            name = line.removeprefix("event: ")
        elif line.startswith("data: "):
            event = json.loads(line.removeprefix("data: "))
            assert event["type"] == name
            name = None
            yield event


def stream(endpoint, path, **body):
    with endpoint.http.stream("POST", path, json=body | {"stream": True}) as reply:
        assert reply.status_code == 200, reply.read()
        return list(named_events(reply.iter_lines()))


def respond(endpoint, **body):
    """A response, which must be the same whole, as events and through the streaming helper."""
    body = {"model": "tiny", "seed": 1, "max_output_tokens": 400, **body}
    whole = Response.model_validate(endpoint.post("/v1/responses", **body), strict=True)
    raw = stream(endpoint, "/v1/responses", **body)
    events = [_RESPONSE_EVENT.validate_python(event, strict=True) for event in raw]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{whole.status}")
    final = events[-1].response
    assert _items(final) == _items(whole)
    assert [e.item for e in events if e.type == "response.output_item.done"] == final.output
    for item in final.output:
        deltas = [e.delta for e in events if e.type.endswith(".delta") and e.item_id == item.id]
        if item.type != "tool_search_call":
            assert "".join(deltas) == text_of(item)
    if whole.status == "completed":
        responses = endpoint.client(api_key="one").responses
        with responses.stream(model="tiny", input="", extra_body=body) as helper:
            assert list(map(text_of, helper.get_final_response().output)) == list(
                map(text_of, whole.output)
            )
    return whole


def text_of(item):
    if content := getattr(item, "content", None):
        return content[0].text
    return item.input if item.type == "custom_tool_call" else item.arguments


def _items(response):
    return [item.model_dump(exclude={"id", "call_id"}) for item in response.output]


def message(endpoint, **body):
    """A message, which must be the same whole and through the streaming helper."""
    body = {"model": "tiny", "seed": 1, "max_tokens": 400, **body}
    reply = endpoint.post("/v1/messages?beta=true", **body)
    whole = anthropic.types.Message.model_validate(reply, strict=True)
    for event in stream(endpoint, "/v1/messages", **body):
        if event["type"] != "ping":
            _MESSAGE_EVENT.validate_python(event, strict=True)
    messages = anthropic_client(endpoint).messages
    with messages.stream(model="tiny", messages=[], max_tokens=1, extra_body=body) as helper:
        streamed = helper.get_final_message()
    assert (streamed.stop_reason, streamed.stop_sequence) == (
        whole.stop_reason,
        whole.stop_sequence,
    )
    assert streamed.usage.output_tokens == whole.usage.output_tokens
    assert input_tokens(streamed) == input_tokens(whole)
    if whole.stop_reason != "max_tokens":  # the helper makes what it can of half a call
        assert _blocks(streamed) == _blocks(whole)
    return whole


def input_tokens(reply):
    usage = reply.usage
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


def _blocks(reply):
    return [block.model_dump(exclude={"id"}, exclude_none=True) for block in reply.content]
