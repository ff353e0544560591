"""Calls that a template renders are parsed back however they are cut, and grammars write them."""

import json
import random
import re
from dataclasses import replace

import jsonschema
import numpy as np
import pytest

from forerun import SamplingParams
from forerun.chat.chat_model import ChatModel
from forerun.chat.chat_request import ChatRequest, Message, PastCall, Tool
from forerun.chat.events import ArgumentsDelta, fold
from forerun.chat.tools.formats.catalog import TOOL_FORMATS
from forerun.config.chat import ChatConfig
from forerun.config.parser_names import REASONING_PARSERS, TOOL_PARSERS
from forerun.sampling import grammars
from forerun.sampling.reasoning import REASONING_FORMATS
from support.runs import shared_path
from support.tool_templates import END, TEMPLATES

TEXT, NULL = {"type": "string"}, {"type": "null"}
STEP = {"type": "object", "properties": {"at": {"type": "array"}, "to": TEXT}, "required": ["to"]}
PROPERTIES = {
    "code": TEXT,
    "count": {"type": "integer", "minimum": -9, "maximum": 99},
    "empty": TEXT,
    "force": {"type": "boolean"},
    "mode": {"enum": ["1", "null"]},
    "note": {"anyOf": [TEXT, NULL]},
    "owner": {"anyOf": [TEXT, NULL]},
    "steps": {"type": "array", "items": {"$ref": "#/$defs/step"}, "maxItems": 2},
    "zip": {"$ref": "#/$defs/zip"},
}
SCHEMA = {
    "type": "object",
    "properties": PROPERTIES,
    "required": ["code", "count"],
    "$defs": {"step": STEP, "zip": {"type": "string", "pattern": "^[0-9]{5}$"}},
}
ARGUMENTS = {
    "code": '\n  if a < b["}"]:\n\tprint(\'é\\n\', "😀")  \n',
    "count": -3,
    "empty": "",
    "force": False,
    "mode": "1",
    "note": "42",
    "owner": None,
    "steps": [{"at": [1.5, True, None, {"k": "7"}], "to": " x,y:z "}],
    "zip": "12345",
}
TOOLS = [Tool("edit", "Edits.", SCHEMA), Tool("edit-all")]
CALLS = [PastCall("edit", ARGUMENTS, "call_a"), PastCall("edit-all", {}, "call_b")]
ASK = ChatRequest([Message("user", ["Go."])], TOOLS, thinking=True)
PARAMS = SamplingParams(max_tokens=600)
# Each real template with tools, its parser, and what follows a reply.
REAL = {
    "GLM-4.7-Flash": ("glm47", "<|observation|>"),
    "Gemma-4-31B-IT-NVFP4": ("gemma4", "<|tool_response>"),
    "gemma-4-E2B-it": ("gemma4", "<|tool_response>"),
    "LFM2-8B-A1B": ("lfm2", "<|im_end|>"),
    "LFM2.5-1.2B-Instruct": ("lfm2", "<|im_end|>"),
    "Ministral-3-14B-Reasoning-2512": ("mistral", "{eos}"),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": ("qwen3_coder", "<|im_end|>"),
    "Qwen3.5-0.8B": ("qwen3_coder", "<|im_end|>"),
    "Qwen3.5-4B": ("qwen3_coder", "<|im_end|>"),
    "Qwen3.8-27B": ("qwen3_coder", "<|im_end|>"),
    "SmolLM3-3B": ("hermes", "<|im_end|>"),
    "gpt-oss-120b": ("openai", "<|call|>"),
    "granite-3.3-8b-instruct": ("granite", "<|end_of_text|>"),
}


@pytest.fixture(autouse=True)
def trusted_grammars(monkeypatch):
    monkeypatch.setattr(grammars, "check_in_isolation", lambda lark: None)


def model_of(llm, name, **options):
    source = TEMPLATES.get(name) or str(shared_path(f"data/configs/{name}/chat_template.jinja"))
    return ChatModel(llm._engine.input_processor, ChatConfig(source, **options))


def after(reply, *more):
    results = [Message("tool", ["Done."], extras={"tool_call_id": c.id}) for c in reply.calls]
    return replace(ASK, messages=[*ASK.messages, reply, *results, *more])


def rendered(model, name):
    """A reply, and its text as the template goes on from the prompt that asked for it."""
    calls = CALLS[: 1 if model.tool_format.is_one_a_message else 2]
    reply = Message("assistant", reasoning="I see." * model.reasons, calls=calls)
    prompt, whole = model.prompt(ASK).text, model.prompt(after(reply)).text
    assert whole.startswith(prompt)
    eos = model._tokenizer.piece(model._tokenizer.eos_token_id)
    ending = REAL[name][1].format(eos=eos) if name in REAL else END
    return reply, whole.removeprefix(prompt).partition(ending)[0]


def read(prepared, *pieces):
    parser, events = prepared.parser(), []
    for place, piece in enumerate(pieces, 1):
        events += parser.feed(piece, place == len(pieces))
    answer = fold(events)
    calls = [(call.name, call.arguments) for call in answer.calls]
    return answer.reasoning, answer.text, calls, parser.has_whole_calls


def expected(reply):
    calls = [(c.name, json.dumps(c.arguments, ensure_ascii=False)) for c in reply.calls]
    return reply.reasoning, "", calls, True


def is_json(text):
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


@pytest.mark.parametrize("name", [*TEMPLATES, *REAL])
def test_a_rendered_call_is_parsed_back_wherever_it_is_cut(llm, name):
    model = model_of(llm, name)
    parser = REAL[name][0] if name in REAL else name.partition("+")[0]
    assert model.tool_format.family == TOOL_PARSERS[parser]
    assert model_of(llm, name, tool_call_parser=parser).tool_format == model.tool_format
    reply, text = rendered(model, name)
    prepared = model.prepare(ASK, SamplingParams(truncate_prompt_tokens=9))
    assert read(prepared, text) == read(prepared, *text, "") == expected(reply)
    for cut in range(0, len(text), 1 if name in REAL else 11):
        assert read(prepared, text[:cut], text[cut:]) == expected(reply)
    for cut in range(0, len(text), 7):  # an answer that ends early
        *_, calls, is_whole = read(prepared, text[:cut])
        assert is_whole == (bool(calls) and all(is_json(arguments) for _, arguments in calls))
        assert all(call in expected(reply)[2] for call in calls if is_json(call[1]))


def test_every_format_and_every_real_template_has_a_case(llm):
    assert {model_of(llm, name).tool_format for name in TEMPLATES} == set(TOOL_FORMATS)
    assert set(TOOL_PARSERS.values()) == {format.family for format in TOOL_FORMATS}
    assert set(REASONING_PARSERS.values()) <= {*REASONING_FORMATS, "none"}
    found = shared_path("data/configs").glob("*/chat_template.jinja")
    assert {path.parent.name for path in found} == set(REAL)


@pytest.mark.parametrize("name", TEMPLATES)
def test_arguments_stream_and_nothing_piles_up(llm, name):
    model, code = model_of(llm, name), "line of code\n" * 30
    calls = [PastCall("edit", {"note": code, "steps": [{"to": code}]})]
    text = model.tool_format.written(calls)
    parser, sent = model.prepare(ASK, PARAMS).parser(), ""
    for at in range(0, len(text), 8):
        events = parser.feed(text[at : at + 8], False)
        sent += "".join(event.text for event in events if isinstance(event, ArgumentsDelta))
        assert text.count("line", 0, at) - sent.count("line") < 6
        assert len(parser._cursor._text) < 200
    assert json.loads(sent) == calls[0].arguments


@pytest.mark.parametrize("name", [*TEMPLATES, *REAL])
def test_a_grammar_takes_what_the_template_writes(steered, name):
    model, processor = model_of(steered, name), steered._engine.input_processor
    text = rendered(model, name)[1].replace(",None,", ",null,").replace(":None,", ":null,")  # Gemma
    tokens = processor.tokenizer.encode(text, False)
    strict = [replace(TOOLS[0], strict=True), TOOLS[1]]
    for fields in ({"tool_choice": "required"}, {"tools": strict}):
        request = model.prepare(replace(ASK, **fields), PARAMS).request
        matcher = request.choices[0].sequence.sampler.constraint.place().matcher.deep_copy()
        assert processor.tokenizer.decode(tokens[matcher.validate_tokens(tokens) :]) == ""
        assert matcher.consume_tokens(tokens) and matcher.is_accepting()


@pytest.mark.parametrize("name", TEMPLATES)
def test_whatever_a_grammar_allows_is_a_call_that_fits_its_schema(steered, name):
    tokenizer, rng = steered._engine.tokenizer, random.Random(name)
    fields = {"tool_choice": "required", "allowed_tools": ["edit"], "parallel_tool_calls": False}
    prepared = model_of(steered, name).prepare(replace(ASK, thinking=False, **fields), PARAMS)
    closers = re.findall(r"<[^<>]*>|.", "\n".join(model_of(steered, name).tool_format.texts))
    closers = ["\n</parameter>", '"', "]", "}", *closers]
    place, tokens = prepared.request.choices[0].sequence.sampler.constraint.place(), []
    while not place.is_end:
        assert len(tokens) < 5000
        step = tokenizer.encode(rng.choice(closers), False)
        if rng.random() < 0.3 or not (step and place.can_spell(step)):
            bits = np.unpackbits(place.mask().view(np.uint8), bitorder="little")
            step = [rng.choice(np.flatnonzero(bits).tolist())]
        place, tokens = place.after(step), tokens + step
    _, text, [(called, arguments)], is_whole = read(prepared, tokenizer.decode(tokens))
    assert (text, called, is_whole) == ("", "edit", True)
    jsonschema.validate(json.loads(arguments), SCHEMA)


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("name", ["qwen3_xml", "gemma4", "openai", "glm47", "deepseek_v4", "lfm2"])
def test_a_reply_that_is_sent_back_keeps_its_tokens(steered, name, choice):
    model = model_of(steered, name)
    reply, text = rendered(model, name)
    steered.script(text)
    params = SamplingParams(max_tokens=900, prediction=text, num_speculative_tokens=8)
    prepared = model.prepare(replace(ASK, tool_choice=choice), params)
    for _ in steered._engine.run([prepared.request]):
        [output] = prepared.request.output().outputs
    answer = fold(prepared.events().read(output))
    assert answer.finish.reason == "tool_calls"
    assert output.spec_decode_metrics.num_accepted_draft_tokens > 0
    calls = [PastCall(call.name, json.loads(call.arguments), call.id) for call in answer.calls]
    again = model.prepare(
        after(Message("assistant", [answer.text], answer.reasoning, calls)), PARAMS
    )
    tokens = [*prepared.request.prompt_token_ids, *output.token_ids[:-1]]
    assert (
        len(calls) == len(reply.calls) and again.request.prompt_token_ids[: len(tokens)] == tokens
    )


@pytest.mark.parametrize("name", ["qwen3_xml", "gemma4", "openai", "deepseek_v4", "LFM2-8B-A1B"])
def test_markers_in_arguments_and_results_stay_text(steered, name):
    model, tokenizer = model_of(steered, name), steered._engine.tokenizer

    def markers(text):
        call = Message("assistant", calls=[PastCall("edit", {"code": text}, "1")])
        messages = [Message("user", [text]), call, Message("tool", [text])]
        tokens = model.prepare(replace(ASK, messages=messages), PARAMS).request.prompt_token_ids
        return [token for token in tokens if token in tokenizer.added_ids]

    assert markers("a" + "".join(sorted(tokenizer.markers))) == markers("a")


XML = "<tool_call>\n<function=edit>\n%s</function>\n</tool_call>"
TO_EDIT = "<|channel|>commentary to=functions.edit <|constrain|>json<|message|>"


@pytest.mark.parametrize(
    ("name", "text", "content", "arguments"),
    [
        ("qwen3_xml", XML % "<parameter=code>a</parameter>b</parameter>", "", "a</parameter>b"),
        ("qwen3_xml", XML % "<parameter=count>\nmany\n</parameter>", "", {"count": "many"}),
        ("qwen3_xml", XML % "<parameter=x>{'a': None}</parameter>", "", {"x": {"a": None}}),
        ("qwen3_xml", XML % "<parameter=x>[a]</parameter>", "", {"x": "[a]"}),
        ("qwen3_xml", "So\n" + XML[12:] % "<parameter=code>\n1\n</parameter>", "So", "1"),
        ("hermes", '<tool_call>{"name":"edit","arguments":{"code":"\\d\n",}}', "", "\\d\n"),
        ("hermes", '<tool_call>{"name":"edit","arguments":{"code":"\\ud83d\\ude00"}}', "", "😀"),
        ("lfm2", "<|tool_call_start|>[edit(code='it's\\x21')]<|tool_call_end|>Ok", "Ok", "it's!"),
        ("lfm2", '<|tool_call_start|>[edit(code="""a\n"b" c""")]', "", 'a\n"b" c'),
        ("gemma4", '<|tool_call>call:edit{ code: "a", x:None }', "", {"code": "a", "x": None}),
        (
            "openai",
            f'<|channel|>commentary<|message|>So<|end|><|start|>assistant{TO_EDIT}{{"code":"a"}}',
            "So",
            "a",
        ),
    ],
)
def test_other_ways_in_which_models_write_arguments(llm, name, text, content, arguments):
    prepared = model_of(llm, name).prepare(ASK, PARAMS)
    arguments = {"code": arguments} if isinstance(arguments, str) else arguments
    calls = [("edit", json.dumps(arguments, ensure_ascii=False))]
    assert read(prepared, text) == read(prepared, *text, "") == ("", content, calls, True)


@pytest.mark.parametrize("name", REAL)
def test_an_agents_history_is_shown_in_order(llm, name):
    model = model_of(llm, name)
    cut_off = PastCall("edit", '{"code": "cut', "call_c")
    reply = Message("assistant", ["Said."], "Thought.", [*CALLS, cut_off])
    assert "Said." in model.prompt(after(reply)).text.partition("Done.")[0]
    later = [Message("system", ["Later."]), Message("user", ["One."]), Message("user", ["Two."])]
    text = model.prompt(after(reply, *later)).text
    assert re.search(r"(?s)Go\.(.*Done\.){3}.*Later\..*One\..*Two\.", text)


@pytest.mark.parametrize("name", ["hermes", "qwen3_xml", "gemma4"])
def test_results_are_shown_in_the_order_of_their_calls(llm, name):
    results = [Message("tool", [f"Of {c.name}."], extras={"tool_call_id": c.id}) for c in CALLS]
    asked = [*ASK.messages, Message("assistant", calls=CALLS)]
    ordered, as_finished = (
        model_of(llm, name).prompt(replace(ASK, messages=[*asked, *results[::step]])).text
        for step in (1, -1)
    )
    assert as_finished == ordered and ordered.index("Of edit.") < ordered.index("Of edit-all.")
