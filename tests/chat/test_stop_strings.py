"""Stop strings apply to an answer's own text, and end it at the same token under drafts."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forerun import LLM, SamplingParams
from forerun.chat.chat_model import ChatModel
from forerun.chat.chat_request import ChatRequest, Message
from forerun.chat.events import Finish, fold
from forerun.chat.messages import read_tools
from forerun.chat.output_parser import OutputParser
from forerun.chat.tools.formats.hermes import HERMES
from forerun.chat.tools.formats.llama import LLAMA
from forerun.chat.tools.tool_choice import ToolChoice
from forerun.config.chat import ChatConfig
from forerun.engine.stop_strings import StopScope, StopStrings
from support.runs import answer, essence, use_free_rows

CALL = '<tool_call>\n{"name": "say", "arguments": {"text": "a. b"}}\n</tool_call>'
TOOLS = read_tools([{"name": "say", "parameters": {"properties": {"text": {"type": "string"}}}}])
SAID = [("say", '{"text": "a. b"}')]


@pytest.fixture(scope="module")
def scripted(tagged):
    """`script(text)` makes that text the answer, as far as a grammar allows."""
    llm = use_free_rows(LLM(tagged))
    backend, sample = llm._engine.runner.backend, llm._engine.runner.backend.sample

    def script(text):
        wanted = [*llm._engine.tokenizer.encode(text, False), *[0] * 200]
        boosts = 100 * np.eye(llm._engine.input_processor.vocab_size, dtype=np.float32)[wanted]
        backend.sample = lambda logits, at, *rest: sample(logits + boosts[at.position], at, *rest)

    llm.script = script
    return llm


def converse(llm, text, options, **fields):
    """The folded answer and its stream. It must not depend on drafts, or on how it is read."""
    llm.script(text)
    model = ChatModel(llm._engine.input_processor, ChatConfig(reasoning_parser="qwen3"))
    results = []
    for length in (0, 5):
        params = SamplingParams(
            max_tokens=200, seed=0, prediction=text, num_speculative_tokens=length, **options
        )
        prepared = model.prepare(ChatRequest([Message("user", ["?"])], **fields), params)
        stream, events = prepared.events(), []
        for _ in llm._engine.run([prepared.request]):
            [output] = prepared.request.output().outputs
            events += stream.read(output)
        assert fold(events) == fold(prepared.events().read(output))
        results.append((essence(output), fold(events), stream.reasoning_tokens))
    assert output.spec_decode_metrics.num_accepted_draft_tokens > 0
    assert results[0] == results[1]
    return fold(events), stream


@pytest.mark.parametrize(
    ("text", "stop", "reasoning", "content"),
    [
        ("<think>One. Two.\n</think>\n\nYes. No.", ".", "One. Two.", "Yes"),
        ("\n<think>\nOne\n</think>\n\nYes\nNo", "\n", "One", "Yes"),
        ("<think>a</think>b c ab d", "ab", "a", "b c "),
        ("<think>One two</think>Yes", "</think>", "One two", ""),
        ("No thought. At all.", ".", "", "No thought"),
        ("Yes or no<|start|>user", "<|start|>", "", "Yes or no"),
        ("Yes\n<|start|>me\n<|start|>user\nNo", "\n<|start|>user", "", "Yes\nme"),
        ("<think>One two<|start|>three", "<|start|>", "One two", ""),
    ],
)
def test_where_an_answer_stops(scripted, text, stop, reasoning, content):
    found, _ = converse(scripted, text, {"stop": stop})
    assert (found.reasoning, found.text, found.finish) == (reasoning, content, Finish("stop", stop))


@pytest.mark.parametrize("stop", ["\n", ".", "}", "say", "</tool_call>"])
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_is_whole(scripted, stop, choice):
    found, _ = converse(scripted, CALL, {"stop": stop}, tools=TOOLS, tool_choice=choice)
    assert [(call.name, call.arguments) for call in found.calls] == SAID
    assert found.finish.reason == "tool_calls"


def test_text_beside_a_call_still_stops(scripted):
    found, _ = converse(scripted, f"{CALL}\nDone. More.", {"stop": "."}, tools=TOOLS)
    assert (found.text, len(found.calls), found.finish.stop) == ("Done", 1, ".")


@pytest.mark.parametrize("skips", [True, False])
@pytest.mark.parametrize("includes", [True, False])
def test_a_completion_stops_at_a_special_token(scripted, skips, includes):
    scripted.script("red green<|start|>blue")
    options = {"skip_special_tokens": skips, "include_stop_str_in_output": includes}
    found = answer(scripted, "a", SamplingParams(stop="<|start|>", **options))
    assert (found.text, found.stop_reason) == ("red green" + "<|start|>" * includes, "<|start|>")


def test_reasoning_tokens_are_those_between_the_tags(scripted):
    thought = "\nred green blue\n"
    count = len(scripted.get_tokenizer().encode(thought))
    assert converse(scripted, f"<think>{thought}</think>Yes", {})[1].reasoning_tokens == count
    assert converse(scripted, "No thought at all", {})[1].reasoning_tokens == 0


PIECES = ["<think>", "</think>", "<tool_call>", "</tool_call>", '{"name": "say"}', *'ab\n{"<;']


@settings(max_examples=300, deadline=None, database=None)
@given(
    st.lists(st.sampled_from(PIECES), min_size=1, max_size=10),
    st.lists(st.text('ab\n<"', min_size=1, max_size=3), min_size=1, max_size=2),
    st.sampled_from([HERMES, LLAMA]),
    st.sampled_from([None, "optional", "started"]),
)
def test_settled_text_is_never_taken_back(pieces, stops, format, reasoning):
    parser = partial(OutputParser, reasoning, ToolChoice(format, TOOLS, False, False, None))

    def first_match(pieces):
        matcher, text, settled = StopStrings(stops, (), StopScope(parser, [])), "", 0
        for place, piece in enumerate(pieces, 1):
            text += piece
            if found := matcher.find(text, len(text) - len(piece), "", place == len(pieces)):
                assert found.start >= settled and text[found.start : found.end] == found.stop
                return found
            assert matcher.settled(len(text)) >= settled
            settled = matcher.settled(len(text))
        return None

    whole = "".join(pieces)
    assert first_match(pieces) == first_match([whole]) == first_match(whole)
