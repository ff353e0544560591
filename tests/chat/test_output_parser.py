"""Reasoning, content and calls are read the same however the text is cut."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forerun.chat.chat_request import Tool
from forerun.chat.events import ReasoningDelta, TextDelta, fold
from forerun.chat.output_parser import OutputParser
from forerun.chat.tools.formats.hermes import HERMES
from forerun.chat.tools.formats.llama import LLAMA
from forerun.chat.tools.formats.mistral import MISTRAL, MISTRAL_ARGS
from forerun.chat.tools.tool_choice import ToolChoice

A = json.dumps({"text": 'a "}" \\ </tool_call> é', "n": [1, {}]}, ensure_ascii=False)
SAY, NOW = f'{{"name": "say", "arguments": {A}}}', '{"name": "now", "arguments": {}}'
BOTH = [("say", A), ("now", "{}")]
TWO_CALLS = {
    HERMES: f"<tool_call>\n{SAY}\n</tool_call>\n<tool_call>\n{NOW}\n</tool_call>",
    LLAMA: f"{SAY}; {NOW}".replace('"arguments"', '"parameters"'),
    MISTRAL: f"[TOOL_CALLS][{SAY}, {NOW}]",
    MISTRAL_ARGS: f"[TOOL_CALLS]say[ARGS]{A}[TOOL_CALLS]now[ARGS]{{}}",
}


def tools(format, is_required=False, is_single=False):
    functions = [Tool(name="say"), Tool(name="now")]
    return ToolChoice(format, functions, is_required, is_single, None)


def read(pieces, choice, reasoning):
    parser, events = OutputParser(reasoning, choice), []
    for place, piece in enumerate(pieces, 1):
        events += parser.feed(piece, place == len(pieces))
    answer = fold(events)
    return answer.reasoning, answer.text, [(call.name, call.arguments) for call in answer.calls]


def read_every_way(text, choice, reasoning=None):
    whole = read([text], choice, reasoning)
    for cut in range(len(text) + 1):
        assert read([text[:cut], text[cut:]], choice, reasoning) == whole
    assert read([*text, ""], choice, reasoning) == whole
    return whole


@pytest.mark.parametrize("is_required", [False, True])
@pytest.mark.parametrize("format", TWO_CALLS)
def test_two_calls_cut_at_every_position(format, is_required):
    text, choice = TWO_CALLS[format], tools(format, is_required)
    assert read_every_way(text, choice) == ("", "", BOTH)
    thought = f"<think>\nNot {text}\n</think>\n\n{text}"
    assert read_every_way(thought, choice, "optional") == (f"Not {text}", "", BOTH)


@pytest.mark.parametrize(
    ("format", "text", "content", "calls"),
    [
        (HERMES, f"Let me see.\n\n{TWO_CALLS[HERMES]}\n", "Let me see.", BOTH),
        (HERMES, f"<tool_call>[{SAY}, {NOW}]</tool_call>", "", BOTH),
        (HERMES, f"<tool_call>{NOW}", "", BOTH[1:]),
        (HERMES, '<tool_call>{"arguments":"{}","name":"now"}</tool_call> Done', "Done", BOTH[1:]),
        (HERMES, f"<tool_call>oops <tool_call>{NOW}</tool_call>", "<tool_call>oops", BOTH[1:]),
        (HERMES, f"<tool_call>\n{SAY[:-1]}\n</tool_call>", "", BOTH[:1]),
        (HERMES, f"<tool_call>{NOW} junk", "junk", BOTH[1:]),
        # These have begun to stream, and stay open.
        (HERMES, f"<tool_call>{SAY[:40]}", "", [("say", A[:11])]),
        (HERMES, f"<tool_call>{SAY[:40]}\\ud800!", "!", [("say", A[:11])]),
        (HERMES, f'<tool_call>{SAY[:40]}" oops}}}}', "oops}}", [("say", A[:11] + '"')]),
        (LLAMA, f"<|python_tag|>{SAY}\n{NOW}", "", BOTH),
        (MISTRAL, f"Sure. [TOOL_CALLS] [{SAY},{NOW}]", "Sure.", BOTH),
        (MISTRAL_ARGS, f"[TOOL_CALLS]say[CALL_ID]a1b2c3d4e[ARGS]{A}[TOOL_CALLS]now{{}}", "", BOTH),
    ],
)
def test_other_ways_in_which_models_write_calls(format, text, content, calls):
    assert read_every_way(text, tools(format)) == ("", content, calls)


@pytest.mark.parametrize(
    ("format", "text"),
    [
        (HERMES, " plain <tool text \n"),
        (HERMES, "Use a <tool_call> tag, then </tool_call>.\n"),
        (HERMES, f"<tool_call>\n{SAY[:30]}"),
        (HERMES, '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>'),
        (HERMES, '<tool_call>{"name": "say", "arguments": [1]}</tool_call>'),
        (HERMES, '<tool_call>{"name": "say", "arguments": {"n": NaN}}</tool_call>'),
        (HERMES, '<tool_call>{"name": "say", "arguments": {"n": 1e999}}</tool_call>'),
        (HERMES, "<tool_call>[]</tool_call>"),
        (HERMES, "<tool_call>" + "[" * 300 + "]" * 300),
        (LLAMA, ' {"name": "Ada", "born": 1815}'),
        (LLAMA, f"It looks like {NOW}"),
        (MISTRAL, "[TOOL_CALLS][{name: now}]"),
        (MISTRAL_ARGS, "[TOOL_CALLS]now[ARGS]"),
    ],
    ids=lambda value: value[:50] if isinstance(value, str) else "",
)
def test_what_is_no_call_comes_back_as_content(format, text):
    assert read_every_way(text, tools(format)) == ("", text, [])


def test_only_the_first_call_without_parallel_calls():
    assert read_every_way(TWO_CALLS[HERMES], tools(HERMES, is_single=True))[2] == BOTH[:1]


@pytest.mark.parametrize(
    ("reasoning", "text", "thought", "content"),
    [
        ("optional", "<think>\na < b\n\nc\n</think>\n\n d \n", "a < b\n\nc", " d \n"),
        ("optional", "\nno <think>tag</think>", "", "\nno <think>tag</think>"),
        ("optional", "<thin", "", "<thin"),
        ("optional", "<think>cut </thi", "cut </thi", ""),
        ("started", "so\n</think>yes</think>", "so", "yes</think>"),
        (None, "<think>a</think>b", "", "<think>a</think>b"),
    ],
)
def test_reasoning(reasoning, text, thought, content):
    assert read_every_way(text, None, reasoning) == (thought, content, [])


def test_text_is_not_held_back_longer_than_it_must_be():
    reader = OutputParser("optional", tools(HERMES))
    assert reader.feed("<think>so", False) == [ReasoningDelta("so")]
    assert reader.feed("</think>Hello <to", False) == [TextDelta("Hello")]
    assert reader.feed("p", False) == [TextDelta(" <top")]


TAGS = ["<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"]
FRAGMENTS = [*TAGS, "<think>", "</think>", SAY, NOW, "now", *'{}[]"\\;, \n<a']


@settings(max_examples=200, deadline=None, database=None)
@given(
    st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join),
    st.sampled_from(list(TWO_CALLS)),
    st.booleans(),
    st.sampled_from([None, "optional", "started"]),
)
def test_any_text_reads_the_same_whole_and_by_character(text, format, is_required, reasoning):
    choice = tools(format, is_required)
    assert read([*text, ""], choice, reasoning) == read([text], choice, reasoning)
