import pytest
import transformers
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI

from support.models import CYCLE
from support.runs import greedy
from support.servers import serve_process

HELLO = [{"role": "user", "content": "the quick brown fox"}]
CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 2}'}}
# It shows everything that a request can pass to a template.
TEMPLATE = (
    "{% if fail %}{{ raise_exception('roles must alternate') }}{% endif %}{{ mood }}"
    "{% for d in documents or [] %}[{{ d.text }}]{% endfor %}"
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}({{ c.function.arguments.a }})"
    "{% endfor %}.{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)


def ask(client, messages=HELLO, extra=None, **options):
    body = {"ignore_eos": True, **(extra or {})}
    options = {"temperature": 0, "max_completion_tokens": 32, **options}
    return client.chat.completions.create(
        model="tiny", messages=messages, extra_body=body, **options
    )


@pytest.fixture(scope="module")
def templated(tiny, tmp_path_factory):
    path = tmp_path_factory.mktemp("template") / "chat.jinja"
    path.write_text(TEMPLATE + "\r\n", encoding="utf-8-sig")
    with serve_process(tiny, "--served-model-name", "tiny", "--chat-template", path) as endpoint:
        yield endpoint


def test_the_answer_and_logprobs_are_those_of_plain_offline_decoding(client, offline, tiny):
    reply = ask(client, logprobs=True, top_logprobs=3, extra={"return_token_ids": True})
    (expected,) = offline.chat(HELLO, greedy(logprobs=3), use_tqdm=False)
    oracle = transformers.AutoTokenizer.from_pretrained(tiny)
    rendered = oracle.apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False)
    assert reply.prompt_token_ids == rendered
    (choice,), (wanted,) = reply.choices, expected.outputs
    assert (choice.message.role, choice.message.content) == ("assistant", wanted.text)
    assert (choice.finish_reason, reply.usage.completion_tokens) == ("length", 32)
    for item, entry in zip(choice.logprobs.content, wanted.logprobs, strict=True):
        values = [logprob.logprob for logprob in entry.values()]
        assert [top.logprob for top in item.top_logprobs] == values
        assert item.logprob == values[0]
    data = b"".join(bytes(item.bytes) for item in choice.logprobs.content)
    assert data.decode(errors="replace") == oracle.decode(wanted.token_ids)
    assert reply.metrics["speculative_decoding"]["num_accepted_draft_tokens"] > 0


def test_the_clients_stream_helper_rebuilds_the_reply(client):
    request = {"model": "tiny", "messages": HELLO, "n": 3, "seed": 2, "logprobs": True}
    request |= {"max_tokens": 24, "extra_body": {"ignore_eos": True}}
    whole = client.chat.completions.create(**request)
    with client.chat.completions.stream(
        **request, stream_options={"include_usage": True}
    ) as stream:
        rebuilt = stream.until_done().current_completion_snapshot
    assert [(c.message.role, c.message.content, c.logprobs.content) for c in rebuilt.choices] == [
        (c.message.role, c.message.content, c.logprobs.content) for c in whole.choices
    ]
    assert rebuilt.usage.completion_tokens == 72
    assert rebuilt.usage.prompt_tokens == ask(client).usage.prompt_tokens


def test_without_a_limit_the_answer_may_fill_the_context(client):
    assert ask(client, max_completion_tokens=None).usage.total_tokens == 256


def test_cached_tokens_are_reported(client):
    messages = [{"role": "user", "content": "only here " + CYCLE}]
    first, second = ask(client, messages).usage, ask(client, messages).usage
    assert first.prompt_tokens_details.cached_tokens == 0
    assert second.prompt_tokens_details.cached_tokens == (second.prompt_tokens - 1) // 16 * 16


def said(role, content, **others):
    return {"role": role, "content": content, **others}


@pytest.mark.parametrize(
    ("messages", "extra", "prompt"),
    [
        ([said("developer", "a"), said("user", "b")], {}, "<system>a.<user>b.<assistant>"),
        ([said("user", [{"type": "text", "text": t} for t in "ab"])], {}, "<user>a\nb.<assistant>"),
        (
            [said("assistant", None, tool_calls=[CALL]), said("tool", "4", tool_call_id="1")],
            {},
            "<assistant>add(2).<tool>4.<assistant>",
        ),
        ([said("user", "a")], {"chat_template_kwargs": {"mood": "!"}}, "!<user>a.<assistant>"),
        ([said("user", "a")], {"documents": [{"text": "d"}]}, "[d]<user>a.<assistant>"),
        ([said("user", "a")], {"add_generation_prompt": False}, "<user>a."),
        ([said("assistant", "red")], {"continue_final_message": True}, "<assistant>red"),
    ],
)
def test_what_the_model_is_shown(templated, messages, extra, prompt):
    reply = ask(templated.client(), messages, extra | {"return_token_ids": True})
    assert templated.post("/detokenize", tokens=reply.prompt_token_ids)["prompt"] == prompt
    counted = templated.post("/tokenize", messages=messages, **extra)
    assert counted["tokens"] == reply.prompt_token_ids


def test_echo_repeats_the_message_that_is_continued(client):
    messages, extra = [*HELLO, said("assistant", "red")], {"continue_final_message": True}
    rest = ask(client, messages, extra).choices[0].message.content
    assert ask(client, messages, extra | {"echo": True}).choices[0].message.content == "red" + rest


def test_a_template_that_raises_is_a_400(templated):
    body = {"messages": HELLO, "chat_template_kwargs": {"fail": True}, "stream": True}
    response = templated.http.post("/v1/chat/completions", json=body)
    assert response.status_code == 400 and "roles must alternate" in response.text


def test_a_prediction_with_one_word_changed(templated):
    words = templated.post("/tokenize", prompt=" quick brown fox jumps over lazy red green blue")
    # Whole words tokenize back to themselves, and sampling keeps them from repeating.
    extra = {"allowed_token_ids": words["tokens"], "num_speculative_tokens": 4}
    options = {"temperature": 5, "seed": 1, "max_completion_tokens": 60}
    client = templated.client()
    text = ask(client, extra=extra, **options).choices[0].message.content
    changed = text.split(" ")
    changed[10] = "pink"
    prediction = {"type": "content", "content": " ".join(changed)}
    reply = ask(client, extra=extra, prediction=prediction, **options)
    assert reply.choices[0].message.content == text
    details = reply.usage.completion_tokens_details
    assert details.accepted_prediction_tokens > 30 and details.rejected_prediction_tokens > 0


def test_langchain(server, offline):
    model = ChatOpenAI(
        base_url=f"{server.url}/v1",
        api_key="none",
        model="tiny",
        temperature=0,
        max_tokens=32,
        stream_usage=True,
        extra_body={"ignore_eos": True},
    )
    expected = offline.chat(HELLO, greedy(), use_tqdm=False)[0].outputs[0].text
    first, *rest = model.stream(HELLO[0]["content"])
    for reply in (model.invoke(HELLO[0]["content"]), sum(rest, first)):
        assert (reply.content, reply.usage_metadata["output_tokens"]) == (expected, 32)


def test_langchain_knows_a_prompt_that_is_too_long(server):
    model = ChatOpenAI(base_url=f"{server.url}/v1", api_key="none", model="tiny", max_retries=0)
    with pytest.raises(ContextOverflowError, match="maximum context length is 256 tokens") as error:
        model.invoke("red " * 300)
    assert error.value.code == "context_length_exceeded"
