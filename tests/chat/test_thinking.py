"""Reasoning in each format: its effort, its budget, and a schema after it."""

import json

import pytest

from forerun import LLM, SamplingParams
from forerun.chat.chat_model import ChatModel
from forerun.chat.chat_request import ChatRequest, Message
from forerun.chat.events import fold
from forerun.config.chat import ChatConfig
from support.runs import answer, essence, greedy
from support.tool_templates import END, TEMPLATES

ASK = [Message("user", ["?"])]
THOUGHT = "so é the quick 😀 fox jumps over it"
NAMES = ["hermes", "gemma4", "openai", "muse_glimmer", "mistral"]


def model_of(llm, source):
    return ChatModel(llm._engine.input_processor, ChatConfig(source))


def converse(llm, name, **options):
    """The answer, and the tokens of its reasoning. Drafts must not change them."""
    model = model_of(llm, TEMPLATES[name])
    whole = model.prompt(ChatRequest([Message("assistant", ["[1]"], THOUGHT)])).text
    text = whole.partition("model:")[2].partition(END)[0]
    llm.script(text)
    outputs = []
    for length in (0, 6):
        drafts = {"prediction": text, "num_speculative_tokens": length}
        params = SamplingParams(max_tokens=150, seed=0, **drafts, **options)
        prepared = model.prepare(ChatRequest(ASK), params)
        for _ in llm._engine.run([prepared.request]):
            [output] = prepared.request.output().outputs
        outputs.append(essence(output))
    assert outputs[0] == outputs[1] and output.spec_decode_metrics.num_accepted_draft_tokens > 0
    stream = prepared.events()
    return fold(stream.read(output)), stream.reasoning_tokens


@pytest.mark.parametrize("form", [None, {"json": {"const": [1]}}])
@pytest.mark.parametrize("name", NAMES)
def test_a_budget_ends_the_reasoning(steered, name, form):
    whole, count = converse(steered, name, structured_outputs=form, thinking_token_budget=99)
    assert (whole.reasoning, whole.text) == (THOUGHT, "[1]")
    for budget in (1, 5, count - 4):
        cut, spent = converse(steered, name, structured_outputs=form, thinking_token_budget=budget)
        assert THOUGHT.startswith(cut.reasoning)  # so no character was cut
        assert budget <= spent <= budget + (3 if cut.reasoning[-1:] in ("é", "😀") else 0)
        assert not form or json.loads(cut.text) == [1]


def test_a_reply_of_several_messages_cannot_reason_again(steered):
    message = "<|channel|>analysis<|message|>%s<|end|><|start|>assistant"
    steered.script(message % "xx" + message % "yyyy")
    params = SamplingParams(max_tokens=150, seed=0, thinking_token_budget=2)
    prepared = model_of(steered, TEMPLATES["openai"]).prepare(ChatRequest(ASK), params)
    for _ in steered._engine.run([prepared.request]):
        [output] = prepared.request.output().outputs
    assert fold(prepared.events().read(output)).reasoning == "xx"


def test_a_budget_applies_to_a_plain_prompt(steered):
    steered.script("x" * 30)
    params = SamplingParams(max_tokens=20, thinking_token_budget=3, skip_special_tokens=False)
    assert answer(steered, "?<think>\n", params).text.startswith("xxx</think>")
    assert answer(steered, "?", params).text == "x" * 20


def test_effort_and_budget_reach_the_template(llm):
    model = model_of(llm, "{{ reasoning_effort }} {{ thinking_budget }} " + TEMPLATES["openai"])
    request = ChatRequest(ASK, reasoning_effort="xhigh", thinking=False)
    prompt = model.prepare(request, SamplingParams(thinking_token_budget=7)).request.prompt
    assert prompt.startswith("high 7 ")
    assert prompt.endswith("<|channel|>analysis<|message|><|end|><|start|>assistant")


def test_suppressed_tokens_are_never_sampled(llm, tagged):
    usual = answer(llm, "red", greedy()).token_ids
    suppressing = LLM(tagged, override_generation_config={"suppress_tokens": [*usual, 10**6]})
    assert not set(usual) & set(answer(suppressing, "red", greedy()).token_ids)
