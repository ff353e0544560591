"""A schema means the same as a tool's parameters and as a response format."""

import json

import openai
import pytest

from support.scripted import serve_scripted

ASK = {"model": "tiny", "messages": [{"role": "user", "content": "Go."}], "max_tokens": 300}
BASE = {"properties": {"id": {"type": "integer"}, "note": {"type": "string"}}, "required": ["id"]}
EXTENSION = {
    "properties": {
        "sizes": {"type": "array", "uniqueItems": True, "items": {"enum": ["s", "m"]}},
        "code": {"type": "string", "pattern": "^(?!0)[0-9]+$"},
    },
    "required": ["sizes"],
}
SCHEMA = {"$defs": {"base": BASE}, "allOf": [{"$ref": "#/$defs/base"}, EXTENSION]}
VALUE = {"id": 1, "note": "n", "sizes": ["m", "s"], "code": "10"}


@pytest.fixture(scope="module")
def scripted(tiny):
    with serve_scripted(tiny, served_model_name=["tiny"]) as endpoint:
        yield endpoint


def call(endpoint, schema):
    tools = [{"type": "function", "function": {"name": "order", "parameters": schema}}]
    return endpoint.client().chat.completions.create(**ASK, tools=tools, tool_choice="required")


def test_a_base_and_an_extension_keep_their_optional_properties(scripted):
    text = json.dumps(VALUE)
    scripted.script(f'<tool_call>\n{{"name": "order", "arguments": {text}}}\n</tool_call>')
    [made] = call(scripted, SCHEMA).choices[0].message.tool_calls
    assert made.function.arguments == text

    scripted.script(text)
    form = {"type": "json_schema", "json_schema": {"name": "order", "schema": SCHEMA}}
    reply = scripted.client().chat.completions.create(**ASK, response_format=form)
    assert reply.choices[0].message.content == text


@pytest.mark.parametrize(
    ("keyword", "value"), [("uniqueItems", True), ("pattern", r"(a)\1"), ("multipleOf", 1e12)]
)
def test_a_refusal_names_the_tool_and_the_keyword(scripted, keyword, value):
    with pytest.raises(openai.BadRequestError, match=f"tool order.*keyword {keyword}"):
        call(scripted, {"properties": {"a": {keyword: value}}})
