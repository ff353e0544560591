"""Tools, reasoning and response formats, through the clients that people use."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

from forerun.chat.chat_model import ChatModel
from forerun.config.chat import ChatConfig
from forerun.sampling import grammars
from support.models import CHAT_TEMPLATE
from support.runs import record_prompts
from support.scripted import serve_scripted, write_tagged_llama
from support.servers import PATIENCE, wait_until


class Paint(pydantic.BaseModel):
    colour: Literal["red", "blue"]
    coats: int = pydantic.Field(ge=1, le=9)


class Order(pydantic.BaseModel):
    paint: Paint
    urgent: bool


ASK = [{"role": "user", "content": "Paint it."}]
STRICT = [openai.pydantic_function_tool(Paint), openai.pydantic_function_tool(Order)]
TOOLS = [{"type": "function", "function": t["function"] | {"strict": False}} for t in STRICT]
RED, BLUE = '{"colour": "red", "coats": 2}', '{"colour": "blue", "coats": 1}'


def template(call):
    """Shows tools, and writes each earlier call as `call` says."""
    return (
        "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}"
        "{% for m in messages %}{{ m.role }}:{{ m.reasoning_content }}{{ m.content }}"
        "{% for c in m.tool_calls or [] %}" + call + "{% endfor %}|{% endfor %}"
    )


NAME = "{{ c.function.name }}"
OPENS = "{% if opened %}<think>\n{% elif closed %}<think></think>\n{% endif %}"
# Each with two calls as that kind of model writes them.
DIALECTS = {
    "hermes": (
        template(f"<tool_call>{NAME}</tool_call>"),
        '<tool_call>\n{"name": "Paint", "arguments": %s}\n</tool_call>\n'
        '<tool_call>\n{"name": "Paint", "arguments": %s}\n</tool_call>',
    ),
    "llama": (
        template(f"<|start_header_id|>ipython {NAME}"),
        '{"name": "Paint", "parameters": %s}; {"name": "Paint", "parameters": %s}',
    ),
    "mistral": (
        template(f"[TOOL_CALLS]{NAME}"),
        '[TOOL_CALLS][{"name": "Paint", "arguments": %s}, {"name": "Paint", "arguments": %s}]',
    ),
    "mistral-args": (
        template(f"[TOOL_CALLS]{NAME}[ARGS]"),
        "[TOOL_CALLS]Paint[ARGS]%s[TOOL_CALLS]Paint[ARGS]%s",
    ),
}


@pytest.fixture(scope="module", params=["tags as tokens", "tags as text"])
def scripted(request, tiny, tmp_path_factory):
    has_tokens = request.param == "tags as tokens"
    model = write_tagged_llama(tmp_path_factory.mktemp("tagged")) if has_tokens else tiny
    with serve_scripted(model, served_model_name=["tiny"]) as endpoint:
        yield endpoint


def use(endpoint, source, **options):
    model = endpoint.service.model
    model.chat = ChatModel(model.input_processor, ChatConfig(source, **options))


@pytest.fixture(params=DIALECTS)
def two_calls(request, scripted):
    source, text = DIALECTS[request.param]
    use(scripted, source)
    return text % (RED, BLUE)


@pytest.fixture
def hermes(scripted):
    use(scripted, DIALECTS["hermes"][0])
    return scripted


def ask(endpoint, messages=ASK, **options):
    """The choice, which must be the same streamed and not."""
    options = {"model": "tiny", "messages": messages, "seed": 1, "max_tokens": 400, **options}
    chat = endpoint.client().chat.completions
    choice = chat.create(**options).choices[0]
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in chat.create(**options, stream=True):
        state.handle_chunk(chunk)
    streamed = state.current_completion_snapshot.choices[0]
    assert gist(streamed) == gist(choice)
    return choice


def calls_of(choice):
    return [(c.function.name, c.function.arguments) for c in choice.message.tool_calls or ()]


def gist(choice):
    message = choice.message
    reasoning = getattr(message, "reasoning", None)
    return reasoning, message.content or None, calls_of(choice), choice.finish_reason


def prompt_of(endpoint, messages, **fields):
    tokens = endpoint.post("/tokenize", messages=messages, **fields)["tokens"]
    return endpoint.post("/detokenize", tokens=tokens)["prompt"]


@pytest.mark.parametrize(
    "options", [{"tools": TOOLS}, {"tools": STRICT}, {"tools": TOOLS, "tool_choice": "required"}]
)
def test_parallel_calls_in_each_format(scripted, two_calls, options):
    scripted.script(two_calls)
    choice = ask(scripted, **options)
    assert gist(choice) == (None, None, [("Paint", RED), ("Paint", BLUE)], "tool_calls")
    assert choice.message.content is None
    ids = {call.id for call in choice.message.tool_calls}
    assert len(ids) == 2 and all(len(each) == 9 and each.isalnum() for each in ids)
    assert calls_of(ask(scripted, parallel_tool_calls=False, **options)) == [("Paint", RED)]


def test_forced_calls_match_their_schema_whatever_the_model_wants(scripted, two_calls):
    scripted.script("I would rather not. " * 3)
    named = {"type": "function", "function": {"name": "Order"}}
    for seed, choice in enumerate([named, "required"]):
        options = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False}
        [(name, arguments)] = calls_of(ask(scripted, seed=seed, **options))
        assert name == "Order" or choice == "required"
        schema = {"Order": Order, "Paint": Paint}[name].model_json_schema()
        jsonschema.validate(json.loads(arguments), schema)


@pytest.mark.parametrize("tools", [TOOLS, STRICT])
def test_auto_may_answer_in_words(scripted, two_calls, tools):
    scripted.script("No {tool} is needed. ")
    assert gist(ask(scripted, tools=tools)) == (None, "No {tool} is needed. ", [], "stop")


def test_tools_beside_a_response_format(scripted, two_calls):
    options = {"tools": TOOLS, "response_format": {"type": "json_object"}}
    scripted.script(two_calls)
    assert calls_of(ask(scripted, **options)) == [("Paint", RED), ("Paint", BLUE)]
    scripted.script('{"name": "Pam"}')
    assert gist(ask(scripted, **options)) == (None, '{"name": "Pam"}', [], "stop")


def test_garbled_unwanted_and_cut_calls(hermes):
    garbled = 'Here: <tool_call>\n{"name": "Paint", "arguments": {"coats": }}\n</tool_call>'
    hermes.script(garbled)
    assert gist(ask(hermes, tools=TOOLS)) == (None, garbled, [], "stop")

    text = DIALECTS["hermes"][1] % (RED, BLUE)
    hermes.script(text)
    assert gist(ask(hermes, tools=TOOLS, tool_choice="none")) == (None, text, [], "stop")
    _, content, calls, reason = gist(ask(hermes, tools=TOOLS, max_tokens=20))
    assert text.startswith(content) and (calls, reason) == ([], "length")
    for tools in (TOOLS, STRICT):
        _, _, [(_, part)], reason = gist(ask(hermes, tools=tools, max_tokens=62))
        assert part and RED.startswith(part) and reason == "length"


@pytest.mark.parametrize("rambling", ["\n\nI have painted it red. ", "\n<tool_response>\nDone. "])
def test_a_model_that_rambles_after_its_calls_is_not_forced_into_more(hermes, rambling):
    hermes.script(DIALECTS["hermes"][1] % (RED, BLUE) + rambling * 9)
    choice = ask(hermes, tools=TOOLS, tool_choice="required")
    assert gist(choice) == (None, None, [("Paint", RED), ("Paint", BLUE)], "tool_calls")


def test_a_strict_tool_is_kept_to_its_schema_under_auto(hermes):
    hermes.script("On it. " + DIALECTS["hermes"][1] % (RED.replace("2", "0"), BLUE))
    choice = ask(hermes, tools=STRICT, parallel_tool_calls=False)
    assert choice.message.content == "On it."
    Paint.model_validate_json(calls_of(choice)[0][1])


def test_the_stream_helper_with_tools(hermes):
    hermes.script(DIALECTS["hermes"][1] % (RED, BLUE))
    chat, kinds = hermes.client().chat.completions, []
    options = {"model": "tiny", "messages": ASK, "tools": STRICT}
    chat.create(**options, max_tokens=1)  # caches the prompt
    # The engine waits within the first call's arguments until their start has arrived.
    hermes.turnstile.hold_after(50)
    with chat.stream(**options, extra_body={"num_speculative_tokens": 0}) as stream:
        for event in stream:
            kinds.append(event.type)
            if event.type == "tool_calls.function.arguments.delta" and event.arguments:
                hermes.turnstile.allow()
        calls = stream.get_final_completion().choices[0].message.tool_calls
    assert [call.function.parsed_arguments for call in calls] == [
        Paint(colour="red", coats=2),
        Paint(colour="blue", coats=1),
    ]
    assert kinds.count("tool_calls.function.arguments.done") == 2
    assert kinds.count("tool_calls.function.arguments.delta") > 2


def test_a_langchain_tool_loop_on_a_template_without_tools(scripted):
    @tool
    def add(a: int, b: int) -> int:
        """Adds two numbers."""
        return a + b

    use(scripted, CHAT_TEMPLATE)
    call = '<tool_call>\n{"name": "add", "arguments": {"a": %d, "b": 3}}\n</tool_call>'
    scripted.script(f"{call % 2}\n{call % 40}", "5 and 43.")
    options = {"base_url": f"{scripted.url}/v1", "api_key": "none", "max_retries": 0}
    model = ChatOpenAI(model="tiny", streaming=True, **options).bind_tools([add])
    prompts, messages = record_prompts(scripted.engine), [HumanMessage("Add.")]
    while (reply := model.invoke(messages)).tool_calls:
        messages += [reply, *map(add.invoke, reply.tool_calls)]

    assert reply.content == "5 and 43."
    assert "Adds two numbers." in prompts[0]
    results = "<tool_response>\n5\n</tool_response>\n<tool_response>\n43\n</tool_response>"
    assert f"{call % 2}\n{call % 40}<|end|>\n<|start|>user\n{results}<|end|>" in prompts[-1]


def test_what_templates_are_shown(scripted):
    calls = [{"id": "1", "function": {"name": name, "arguments": "{}"}} for name in "fg"]
    history = [{"role": "assistant", "content": None, "reasoning": "hm", "tool_calls": calls}]
    use(scripted, DIALECTS["mistral"][0])
    shown = prompt_of(scripted, history, tools=TOOLS)
    assert shown == "Paint;Order;assistant:hm[TOOL_CALLS]f[TOOL_CALLS]g|"
    use(scripted, DIALECTS["llama"][0])
    assert prompt_of(scripted, history).count("assistant:") == 2
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    use(scripted, refusal + CHAT_TEMPLATE)
    assert prompt_of(scripted, ASK, tools=TOOLS).startswith("<|start|>user\nYou can call")


@pytest.mark.parametrize(
    "mention",
    [
        "{% for m in messages if m.content is none %}{{ m.tool_calls }}{% endfor %}",
        "{% for m in messages if m.tool_calls %}{{ raise_exception('no') }}{% endfor %}",
    ],
    ids=["drops", "refuses"],
)
def test_earlier_calls_reach_a_template_that_only_mentions_them(scripted, mention):
    use(scripted, mention + CHAT_TEMPLATE)
    call = {"function": {"name": "Paint", "arguments": RED}}
    history = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Done"}]
    shown = prompt_of(scripted, ASK + history)
    assert f'{{"name": "Paint", "arguments": {RED}}}' in shown and "\nDone\n" in shown


def test_an_unknown_format_needs_a_parser_or_a_forced_call(scripted):
    source = template(f"<call>{NAME}</call>")
    use(scripted, source)
    scripted.script(DIALECTS["hermes"][1] % (RED, BLUE))
    with pytest.raises(openai.BadRequestError, match="--tool-call-parser"):
        ask(scripted, tools=TOOLS)
    assert len(calls_of(ask(scripted, tools=TOOLS, tool_choice="required"))) == 2
    use(scripted, source, tool_call_parser="hermes")
    assert len(calls_of(ask(scripted, tools=TOOLS))) == 2


def test_a_schema_applies_only_after_the_reasoning(hermes):
    use(hermes, DIALECTS["hermes"][0] + OPENS)
    form = {"response_format": {"type": "json_schema", "json_schema": {"name": "paint"}}}
    form["response_format"]["json_schema"]["schema"] = STRICT[0]["function"]["parameters"]
    thought = "Not {JSON} < yet.\n</think>\n\n"
    expected = ("Not {JSON} < yet.", RED, [], "stop")

    hermes.script(f"<think>\n{thought}{RED}")
    assert gist(ask(hermes)) == gist(choice := ask(hermes, **form)) == expected
    assert choice.message.reasoning_content == expected[0]
    count = hermes.post("/tokenize", prompt="\nNot {JSON} < yet.\n")["count"]
    chat, options = hermes.client().chat.completions, {"model": "tiny", "messages": ASK}
    *_, last = chat.create(**options, stream=True, stream_options={"include_usage": True})
    for usage in (last.usage, chat.create(**options).usage):
        assert usage.completion_tokens_details.reasoning_tokens == count
    assert gist(ask(hermes, extra_body={"include_reasoning": False})) == (None, *expected[1:])
    closed = ask(hermes, extra_body={"chat_template_kwargs": {"closed": True}}, **form)
    assert gist(closed)[0] is None and Paint.model_validate_json(closed.message.content)

    hermes.script(thought + RED)
    assert gist(ask(hermes, extra_body={"chat_template_kwargs": {"opened": 1}}, **form)) == expected
    hermes.script(f"<think>\n{thought}No.")
    assert Paint.model_validate_json(ask(hermes, **form).message.content)
    hermes.script(RED)
    assert gist(ask(hermes, **form)) == (None, *expected[1:])

    hermes.script(f"<think>\n{thought}" + DIALECTS["hermes"][1] % (RED, BLUE))
    for options in ({"tools": STRICT}, {"tools": TOOLS, "tool_choice": "required"}):
        reasoning, content, calls, _ = gist(ask(hermes, **options))
        assert (reasoning, content, len(calls)) == (expected[0], None, 2)
    use(hermes, DIALECTS["hermes"][0] + OPENS, reasoning_parser="none")
    assert ask(hermes).message.content.startswith("<think>")


def test_the_next_name_or_number_in_the_prose_is_drafted(hermes):
    record = {"who": "Ida", "town": "Zagreb", "age": 7}
    kinds = {"who": {"type": "string"}, "town": {"type": "string"}, "age": {"type": "integer"}}
    schema = {"properties": kinds, "required": list(kinds), "additionalProperties": False}
    hermes.script(json.dumps(record))
    messages = [{"role": "user", "content": "So Ida went to Zagreb with Max when she was 7."}]
    [choice] = hermes.post(
        "/v1/chat/completions", messages=messages, guided_json=schema, return_drafters=True
    )["choices"]
    assert json.loads(choice["message"]["content"]) == record
    drafters = {token["text"]: token["drafter"] for token in choice["drafters"]}
    assert drafters["Z"] == drafters["7"] == "grammar"


def test_compiling_stalls_no_other_request(hermes, monkeypatch):
    hermes.script("fine")
    assert ask(hermes, extra_body={"guided_choice": ["fine"]}).message.content == "fine"
    release, compiling = threading.Event(), []
    monkeypatch.setattr(
        grammars,
        "check_in_isolation",
        lambda lark: compiling.append(lark) or release.wait(PATIENCE),
    )
    with ThreadPoolExecutor(7) as pool:
        slow = [pool.submit(ask, hermes, extra_body={"guided_choice": [n]}) for n in "1234567"]
        wait_until(lambda: len(compiling) == 7)
        assert ask(hermes).message.content == "fine"
        assert ask(hermes, extra_body={"guided_choice": ["fine"]}).message.content == "fine"
        assert not any(future.done() for future in slow)
        release.set()
    assert [future.result().message.content for future in slow] == list("1234567")


def test_parse_with_a_pydantic_model(server, plain_server):
    options = {"model": "tiny", "messages": ASK, "response_format": Order, "seed": 3}
    reply, expected = (e.client().chat.completions.parse(**options) for e in (server, plain_server))
    assert isinstance(reply.choices[0].message.parsed, Order)
    assert reply.choices[0].message.content == expected.choices[0].message.content
    assert reply.metrics["speculative_decoding"]["num_accepted_draft_tokens"] > 0
    with pytest.raises(openai.LengthFinishReasonError):
        server.client().chat.completions.parse(**options, max_tokens=9)


@pytest.mark.parametrize(
    "fields",
    [
        {"structured_outputs": {"json": {"const": [1]}}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": [1]}}}},
        {"guided_json": {"const": [1]}, "guided_decoding_backend": "xgrammar"},
        {"guided_json": '{"const": [1]}', "guided_whitespace_pattern": " {0}"},
        {"guided_regex": r"\[1]"},
        {"guided_choice": ["[1]"]},
        {"guided_grammar": 'root ::= "[1]"'},
    ],
)
def test_every_spelling_on_both_routes(server, fields):
    assert server.post("/v1/completions", prompt="a", **fields)["choices"][0]["text"] == "[1]"
    reply = server.post("/v1/chat/completions", messages=ASK, **fields)
    assert reply["choices"][0]["message"]["content"] == "[1]"
