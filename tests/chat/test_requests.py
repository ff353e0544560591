"""One request gives one prompt and one meaning, offline and through the protocol."""

import json
import logging
import shutil

import jsonschema
import numpy as np
import pytest
import transformers

from forerun import ForerunError, SamplingParams
from forerun.config.server import ServerConfig
from forerun.errors import ContextLengthError
from forerun.sampling.params import PoolingParams
from forerun.server.protocols.dispatch import decode
from forerun.server.protocols.openai import unknown_fields
from forerun.server.protocols.openai.schemas import TokenizeBody, parse_body
from forerun.server.protocols.openai.tokenize import tokenize
from forerun.server.protocols.served_model import ServedModel
from support.models import CHAT_TEMPLATE
from support.runs import greedy, plain, random_prompt, shared_path

CHAT, COMPLETE, EMBED = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
ASK = [{"role": "user", "content": "red <|end|> green"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "a/b", "description": "d", "parameters": CITY}}]
SWITCHES = "{{ enable_thinking }},{{ reasoning_effort }},{{ verbosity }},{{ mood }}"


def reply(llm, url=CHAT, config=None, **body):
    """As a batch job gets it: with no server."""
    model = ServedModel(llm._engine, ServerConfig(**config or {}))
    given = {CHAT: {"messages": ASK}, COMPLETE: {"prompt": "red"}, EMBED: {"input": "red"}}[url]
    call = decode(model, url, given | body)
    requests = call.prepare()
    list(llm._engine.run(requests))
    return call.reply([request.output() for request in requests])


def prompt(llm, template, config=None, **body):
    config = {"chat_template": template, **(config or {})}
    return reply(llm, config=config, max_tokens=1, return_prompt_text=True, **body)["prompt_text"]


@pytest.fixture(scope="module")
def short(tiny):
    return plain(tiny, max_model_len=64, task="embed")


@pytest.mark.parametrize("choice", [None, "none", "required"])
def test_tools_give_the_same_ids_offline_served_and_counted(llm, choice):
    fields = {"messages": ASK, "tools": TOOLS, "tool_choice": choice}
    served = reply(llm, max_tokens=9, seed=1, return_token_ids=True, **fields)
    [offline] = llm.chat(sampling_params=SamplingParams(max_tokens=9, seed=1), **fields)
    model = ServedModel(llm._engine, ServerConfig())
    counted = tokenize(model, parse_body(TokenizeBody, fields))["tokens"]
    assert served["prompt_token_ids"] == offline.prompt_token_ids == counted
    assert served["choices"][0]["token_ids"] == offline.outputs[0].token_ids
    assert '"name": "a/b"' in offline.prompt


def test_a_conversation_with_tools_gets_the_template_named_tool_use(tiny, tmp_path):
    oracle = transformers.AutoTokenizer.from_pretrained(tiny)
    for_tools = "{% for t in tools %}{{ t.function | tojson }}{% endfor %}" + CHAT_TEMPLATE
    oracle.chat_template = {"default": CHAT_TEMPLATE, "tool_use": for_tools}
    messages = [{"role": "user", "content": "red"}]
    for as_files in (True, False):
        folder = shutil.copytree(tiny, tmp_path / str(as_files))
        (folder / "chat_template.jinja").unlink()
        oracle.save_pretrained(folder, save_jinja_files=as_files)
        llm = plain(folder)
        for tools in (TOOLS, None):
            options = {"tools": tools, "add_generation_prompt": True, "return_dict": False}
            expected = oracle.apply_chat_template(messages, **options)
            [output] = llm.chat(messages, greedy(max_tokens=1), tools=tools, tool_choice="none")
            assert output.prompt_token_ids == expected


def test_offline_tools_need_no_known_format(llm):
    template = "{{ tools[0].function.name }}<tool_call><function=>{{ messages[0].role }}"
    [output] = llm.chat(ASK, greedy(max_tokens=1), tools=TOOLS, chat_template=template)
    assert output.prompt.startswith("a/b")


@pytest.mark.parametrize("required", [[], ["days"]])
def test_a_required_tool_takes_the_schemas_that_a_response_format_does(llm, required):
    days = {"properties": {"days": {"enum": [1, 2]}}, "required": required}
    schema = {"allOf": [{"$ref": "#/$defs/City"}, days], "$defs": {"City": CITY}}
    fields = {"tool_choice": "required", "parallel_tool_calls": False, "n": 4, "seed": 1}
    fields["logit_bias"] = {str(llm._engine.tokenizer.vocabulary[","]): 50}  # asks for more keys
    choices = reply(llm, tools=[{"name": "f", "parameters": schema}], **fields)["choices"]
    made = [json.loads(c["message"]["tool_calls"][0]["function"]["arguments"]) for c in choices]
    for arguments in made:
        jsonschema.validate(arguments, schema)
        assert set(arguments) == {"city", "days"}


def test_a_tool_can_be_named_with_a_slash(llm):
    tools = [
        {"function": {"name": "a/b", "parameters": CITY}},
        {"name": "c"},
    ]
    named = {"type": "function", "function": {"name": "a/b"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    for choice in (named, allowed):
        answer = reply(llm, tools=tools, tool_choice=choice, parallel_tool_calls=False, seed=1)
        [call] = answer["choices"][0]["message"]["tool_calls"]
        assert call["function"]["name"] == "a/b"
        assert set(json.loads(call["function"]["arguments"])) == {"city"}


@pytest.mark.parametrize(
    "schema", [{"type": "integer", "minimum": 2, "maximum": 1}, {"$ref": "#/no"}]
)
def test_a_schema_that_cannot_be_enforced_is_refused_with_its_tool(llm, schema):
    bad = {"name": "bad", "parameters": {"properties": {"n": schema}, "required": ["n"]}}
    with pytest.raises(ForerunError, match="The tool bad: "):
        reply(llm, tools=[*TOOLS, bad], tool_choice="required")


@pytest.mark.parametrize("prefill", ["<", "end", "|>", "red ", " red\n", ""])
@pytest.mark.parametrize("content", ["m.content", "m.content | trim", "m.content[-1].text | trim"])
def test_the_prompt_ends_with_exactly_the_prefill(llm, prefill, content):
    messages = [{"role": "user", "content": "end"}, {"role": "assistant", "content": prefill}]
    template = CHAT_TEMPLATE.replace("m.content", content)
    shown = prompt(llm, template, messages=messages, continue_final_message=True)
    assert shown == "<|start|>user\nend<|end|>\n<|start|>assistant\n" + prefill


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        ({}, ",,,calm"),
        ({"reasoning_effort": "high", "verbosity": "low"}, "True,high,low,calm"),
        ({"reasoning_effort": "none"}, "False,none,,calm"),
        ({"enable_thinking": False}, "False,,,calm"),
        ({"think": True}, "True,,,calm"),
        ({"think": "low"}, "True,low,,calm"),
        ({"thinking": {"type": "disabled"}}, "False,,,calm"),
        ({"reasoning": {"effort": "low"}}, "True,low,,calm"),
        ({"think": False, "chat_template_kwargs": {"enable_thinking": 1, "mood": "!"}}, "1,,,!"),
    ],
)
def test_fields_that_reach_the_template(llm, fields, shown):
    defaults = {"default_chat_template_kwargs": {"mood": "calm"}}
    assert prompt(llm, SWITCHES, defaults, **fields) == shown


def test_reasoning_is_turned_off_under_a_template_that_has_no_switch(llm):
    for template in ("{{ 1 }}<think>\n", "{{ 1 }}{# <think> #}"):
        assert prompt(llm, template, think=False) == "1<think>\n\n</think>\n\n"
    assert prompt(llm, "{{ 1 }}{% if enable_thinking %}<think>{% endif %}", think=False) == "1"
    assert prompt(llm, "{{ 1 }}", think=False) == "1"


def test_an_effort_that_the_template_lacks_becomes_the_nearest(llm):
    template = shared_path("data/configs/Qwen3.8-27B/chat_template.jinja").read_text()
    for given, nearest in (("high", "xhigh"), ("minimal", "low")):
        shown = prompt(llm, template, reasoning_effort=given)
        assert f"effort is set to {nearest}" in shown


def test_content_parts_and_their_formats(llm):
    parts = [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "a"}, "b"]
    messages = [{"role": "assistant", "content": parts}]
    template = "{{ messages[0].reasoning_content }}|{{ messages[0].content }}"
    assert prompt(llm, template, messages=messages) == "hm|a\nb"
    listed = prompt(llm, template, {"chat_template_content_format": "openai"}, messages=messages)
    assert listed == f"hm|{[{'type': 'text', 'text': text} for text in 'ab']}"


def test_tools_can_be_left_out_where_none_may_be_called(llm):
    config, template = {"exclude_tools_when_tool_choice_none": True}, "{{ tools }}"
    assert prompt(llm, template, config, tools=TOOLS, tool_choice="none") == "None"
    assert "a/b" in prompt(llm, template, tools=TOOLS, tool_choice="none")


@pytest.mark.parametrize("url", [CHAT, COMPLETE])
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"repeat_penalty": 0.01}, {"repetition_penalty": 0.01}),
        ({"n_predict": 3}, {"max_tokens": 3}),
        ({"max_completion_tokens": 3}, {"max_tokens": 3}),
        ({"n_predict": 9, "max_tokens": 3}, {"max_tokens": 3}),
        ({"max_tokens": -1}, {"max_tokens": 64}),
        ({"options": {"num_predict": 3, "top_k": 1, "num_ctx": 9}}, {"max_tokens": 3, "top_k": 1}),
        ({"logit_bias": [[7, 50], [8, False]]}, {"logit_bias": {"7": 50, "8": -1e30}}),
        ({"grammar": 'root ::= "x"'}, {"guided_choice": ["x"]}),
        ({"json_schema": {"const": 1}}, {"guided_choice": ["1"]}),
        ({"format": {"const": 1}}, {"guided_choice": ["1"]}),
        ({"format": "json"}, {"response_format": {"type": "json_object"}}),
        (
            {"response_format": {"type": "json_object", "schema": {"const": {}}}},
            {"guided_choice": ["{}"]},
        ),
        ({"store": True, "keep_alive": "5m", "cache_prompt": True, "typical_p": 1.0}, {}),
    ],
    ids=str,
)
def test_other_servers_fields(short, url, theirs, ours):
    assert (
        reply(short, url, seed=5, **theirs)["choices"]
        == reply(short, url, seed=5, **ours)["choices"]
    )


def test_no_limit_means_the_whole_context(short):
    assert reply(short, COMPLETE, n_predict=-1, ignore_eos=True)["usage"]["total_tokens"] == 64


@pytest.mark.parametrize(
    ("field", "words"),
    [
        ("max_token", "'max_tokens'"),
        ("maxTokens", "'max_tokens'"),
        ("temprature", "'temperature'"),
        ("tempertaure", "'temperature'"),
        ("top-p", "'top_p'"),
        ("repeat_penality", "'repeat_penalty'"),
        ("steam", "'stream'"),
        ("tool", "'tools'"),
        ("presense_penality", "'presence_penalty'"),
        ("mirostat", "mirostat is not supported"),
    ],
)
def test_refused_fields_are_named(short, field, words):
    with pytest.raises(ForerunError, match=words) as refusal:
        reply(short, **{field: 2})
    assert refusal.value.param == field


def test_an_unknown_field_is_logged_once_and_only_so_many_are(short, caplog, monkeypatch):
    monkeypatch.setattr(unknown_fields, "_logged", set())
    real = "top_n speed return_tokens repeat_last_n n_indent min_length safe_prompt id x\x1b[2J"
    fields = dict.fromkeys(real.split(), 1) | {"max_tokens": 1, "top_a": 0, "typ_p": 1, "n_keep": 4}
    with caplog.at_level(logging.WARNING, "forerun"):
        reply(short, **fields), reply(short, **fields)
        assert len(caplog.messages) == 9 and all(map(str.isprintable, caplog.messages))
        reply(short, max_tokens=1, **{f"{n}{'x' * 9999}": 1 for n in range(999)})
    assert len(caplog.messages) == len(unknown_fields._logged) == 256
    assert max(map(len, caplog.messages)) < 200


def test_minus_one_keeps_what_fits_beside_the_answer(short):
    text = "red green blue " * 50
    for url, given in (
        (COMPLETE, {"prompt": text}),
        (CHAT, {"messages": [{"role": "user", "content": text}]}),
    ):
        fields = {"truncate_prompt_tokens": -1, "max_tokens": 10, "ignore_eos": True}
        usage = reply(short, url, **fields, **given)["usage"]
        assert (usage["prompt_tokens"], usage["completion_tokens"]) == (54, 10)
    keep = {"tokenization_kwargs": {"truncate_prompt_tokens": -1}}
    for output in short.generate([text, random_prompt(60)], greedy(max_tokens=10), **keep):
        assert (len(output.prompt_token_ids), len(output.outputs[0].token_ids)) == (54, 10)
    assert reply(short, EMBED, input=text, truncate_prompt_tokens=-1)["usage"]["total_tokens"] == 64
    assert len(short.embed(text, truncate_prompt_tokens=-1)[0].prompt_token_ids) == 64
    with pytest.raises(ContextLengthError):
        short.generate(text, greedy(max_tokens=64), **keep)


@pytest.mark.parametrize("url", [CHAT, COMPLETE, EMBED])
@pytest.mark.parametrize("words", [99, 10**6])
def test_a_long_prompt_gets_the_words_that_clients_match(short, url, words):
    text = "red " * words
    given = {"messages": [{"role": "user", "content": text}], "prompt": text, "input": text}
    with pytest.raises(ContextLengthError, match=r"^This model's maximum context length is 64 tok"):
        reply(short, url, **given)


def test_a_salt_divides_the_prefix_cache(llm):
    def cached(url, **fields):
        text = f"{url} red green blue " * 9
        given = (
            {"prompt": text}
            if url == COMPLETE
            else {"messages": [{"role": "user", "content": text}]}
        )
        usage = reply(llm, url, max_tokens=1, **given, **fields)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] > 0

    for url in (CHAT, COMPLETE):
        salts = [None, None, "a", "a", "b"]
        assert [cached(url, cache_salt=salt) for salt in salts] == [False, True, False, True, False]
        assert not cached(url, cache_prompt=False) and not cached(url, cache_prompt=False)
    outputs = [llm.generate(random_prompt(40) | {"cache_salt": s}, greedy())[0] for s in "aab"]
    assert [output.num_cached_tokens for output in outputs] == [0, 32, 0]


def test_dimensions_keep_the_first_components_at_unit_length(short):
    first = np.array(reply(short, EMBED)["data"][0]["embedding"][:8])
    cut = reply(short, EMBED, dimensions=8)["data"][0]["embedding"]
    assert cut == pytest.approx(first / np.linalg.norm(first), abs=1e-6)
    assert (
        short.embed("red", pooling_params=PoolingParams(dimensions=8))[0].outputs.embedding == cut
    )
    with pytest.raises(ForerunError, match="dimensions must be from 1 to 72"):
        reply(short, EMBED, dimensions=73)


def said(*turns):
    return [{"role": role, "content": text} for role, text in map(str.split, turns)]


TURNS = "{% for m in messages if m.role in ('user', 'assistant') %}[{{ m.content }}]{% endfor %}"
ONE_SYSTEM = "{% if messages[0].role == 'system' %}({{ messages[0].content }}){% endif %}" + TURNS
STRICT = "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('no') }}{% endfor %}"
IN_TURN = "{% for m in messages %}{{ 1 / loop.changed(m.role) and '' }}{% endfor %}"
EVERY = "{% for m in messages %}{{ m.role }}={{ m.content }};{% endfor %}"


@pytest.mark.parametrize(
    ("template", "turns", "shown"),
    [
        (ONE_SYSTEM, ["system a", "developer b", "user c"], "(a\n\nb)[c]"),
        (STRICT + ONE_SYSTEM, ["system a", "developer b", "user c"], "(a\n\nb)[c]"),
        (ONE_SYSTEM, ["system a", "user b", "system c", "user d"], "(a)[b][c][d]"),
        (ONE_SYSTEM, ["user a", "assistant b", "system c", "user d"], "[a][b][c][d]"),
        (STRICT + ONE_SYSTEM, ["user a", "assistant b", "system c"], "[a][b][c]"),
        (IN_TURN + TURNS, ["user a", "user b", "assistant c", "assistant d"], "[a\n\nb][c\n\nd]"),
        (TURNS, ["system a", "user b", "system c"], "[a\n\nb][c]"),
        (TURNS, ["user a", "function b"], "[a][<tool_response>\nb\n</tool_response>]"),
        (EVERY, ["system a", "system b", "cat c"], "system=a;system=b;cat=c;"),
    ],
)
def test_a_template_loses_no_message(llm, template, turns, shown):
    assert prompt(llm, template, messages=said(*turns)) == shown


def test_a_role_that_the_template_passes_over_is_refused(llm):
    with pytest.raises(ForerunError, match="leaves out messages of the role 'User'"):
        prompt(llm, ONE_SYSTEM, messages=said("system a", "User b"))


def test_a_call_in_openais_older_form_reaches_the_prompt(llm):
    call = {"role": "assistant", "function_call": {"name": "f", "arguments": '{"a": 1}'}}
    assert '{"name": "f", "arguments": {"a": 1}}' in prompt(llm, TURNS, messages=[*ASK, call])


@pytest.mark.parametrize("types", [["object"], ["null", "object"], None])
def test_a_tool_may_spell_its_type_as_a_response_format_may(llm, types):
    tools = [{"name": "f", "parameters": CITY | {"type": types}}]
    answer = reply(llm, tools=tools, tool_choice="required", parallel_tool_calls=False, seed=1)
    [call] = answer["choices"][0]["message"]["tool_calls"]
    jsonschema.validate(json.loads(call["function"]["arguments"]), CITY)
