import asyncio
from collections import defaultdict

import numpy as np
import openai
import pytest
from scipy.special import log_softmax

from forerun import SamplingParams
from forerun.config.fields import options_of
from support.models import CYCLE, oracle_logits
from support.runs import answer, greedy, random_prompt
from support.servers import serve_process, serve_thread

ROBOT = "A robot may not injure a human being"
LONG = {"ignore_eos": True}


def accepted(reply):
    fields = reply if isinstance(reply, dict) else reply.model_dump()
    return fields["metrics"]["speculative_decoding"]["num_accepted_draft_tokens"]


def test_the_request_that_killed_vllm(client):
    reply = client.completions.create(model="tiny", prompt=ROBOT, n=2, logprobs=3, seed=1)
    assert [choice.index for choice in reply.choices] == [0, 1]
    assert reply.choices[0].text != reply.choices[1].text
    for choice in reply.choices:
        assert all(len(top) in (3, 4) for top in choice.logprobs.top_logprobs)
    assert reply.usage.completion_tokens == sum(len(c.logprobs.tokens) for c in reply.choices)
    assert accepted(reply) > 0


OPTIONS = [
    {},
    {"temperature": 0.8, "seed": 3, "top_k": 20, "top_p": 0.9, "min_p": 0.01},
    {"presence_penalty": 1.0, "frequency_penalty": 0.5, "repetition_penalty": 1.3},
    {"logit_bias": {"7": 4.0}, "bad_words": ["red"], "allowed_token_ids": list(range(5, 200))},
    {"stop": ["e", "a"], "min_tokens": 12, "include_stop_str_in_output": True},
    {"stop_token_ids": list(range(100, 110)), "min_tokens": 12, "ignore_eos": False},
    {"skip_special_tokens": False, "spaces_between_special_tokens": False, "logit_bias": {"1": 5}},
    {"truncate_prompt_tokens": 5, "num_speculative_tokens": 2, "prediction": "red"},
    {"thinking_token_budget": 4},
    {"structured_outputs": {"regex": "[a-z]{4} and [0-9]{4}"}, "ignore_eos": False},
    {"n": 2, "best_of": 3, "temperature": 1.0, "seed": 5, "logprobs": 1, "prompt_logprobs": 1},
]


def test_the_options_above_are_all_that_there_are():
    assert {"max_tokens"}.union(*OPTIONS) == set(options_of(SamplingParams))


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: next(iter(options), "greedy"))
def test_each_option_gives_what_plain_offline_decoding_does(server, offline, options):
    reply = server.complete(prompt=CYCLE, max_tokens=32, return_token_ids=True, **options)
    (expected,) = offline.generate(CYCLE, greedy(**options), use_tqdm=False)
    assert [
        (c["token_ids"], c["text"], c["finish_reason"], c["stop_reason"]) for c in reply["choices"]
    ] == [(o.token_ids, o.text, o.finish_reason, o.stop_reason) for o in expected.outputs]
    assert reply["usage"]["prompt_tokens"] == len(expected.prompt_token_ids)
    assert accepted(reply) > 0


def test_text_lists_and_token_ids(server, offline):
    texts = [ROBOT, CYCLE]
    ids = [server.post("/tokenize", prompt=text)["tokens"] for text in texts]
    expected = [answer(offline, text, greedy(max_tokens=16)).text for text in texts]
    for prompt, wanted in [(texts, expected), (ids, expected), (ids[1], expected[1:])]:
        assert [choice["text"] for choice in server.complete(prompt=prompt)["choices"]] == wanted
    twice = server.complete(prompt=texts, n=2)["choices"]
    assert [(c["index"], c["text"]) for c in twice] == [(i, expected[i // 2]) for i in range(4)]


def test_echoed_logprobs_are_the_oracles(server, tiny_oracle):
    reply = server.complete(prompt=ROBOT, echo=True, logprobs=3, return_token_ids=True)
    (choice,) = reply["choices"]
    tokens = choice["prompt_token_ids"] + choice["token_ids"]
    expected = log_softmax(oracle_logits(tiny_oracle, tokens), axis=-1)[:-1]
    logprobs = choice["logprobs"]
    assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
    chosen = expected[range(len(expected)), tokens[1:]]
    np.testing.assert_allclose(logprobs["token_logprobs"][1:], chosen, atol=1e-3)
    top = [list(entry.values())[:3] for entry in logprobs["top_logprobs"][1:]]
    np.testing.assert_allclose(top, -np.sort(-expected)[:, :3], atol=1e-3)
    assert choice["text"].startswith(ROBOT) and accepted(reply) > 0


def test_text_offsets_point_at_each_token(server):
    words = server.post("/tokenize", prompt="the quick brown fox jumps over a lazy dog")["tokens"]
    reply = server.complete(prompt="<|start|>é red", echo=True, logprobs=0, allowed_token_ids=words)
    (choice,) = reply["choices"]
    tokens, offsets = choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]
    assert tokens[:4] == ["<|start|>", "bytes:\\xc3", "bytes:\\xa9", " red"]
    assert offsets[:4] == [0, 9, 9, 10]
    ends = [*offsets[4:], len(choice["text"])]
    assert [choice["text"][a:b] for a, b in zip(offsets[3:], ends, strict=True)] == tokens[3:]


@pytest.mark.parametrize("stream", [False, True])
def test_scoring_generates_nothing_and_the_cache_hides_nothing(client, stream):
    def score():
        reply = client.completions.create(
            model="tiny", prompt=CYCLE, max_tokens=0, echo=True, logprobs=1, stream=stream
        )
        (reply,) = reply if stream else [reply]
        return reply.choices[0]

    first = score()
    assert (first.text, first.finish_reason) == (CYCLE, "length")
    assert len(first.logprobs.tokens) > 32 and "".join(first.logprobs.tokens) == CYCLE
    assert score() == first


@pytest.mark.parametrize(
    "options",
    [
        {"n": 3},
        {"n": 2, "best_of": 2, "echo": True},
        {"n": 1, "best_of": 3},
        {"n": 2, "stop": ["ee", " blue", "ro", "e "], "prompt": [ROBOT, CYCLE]},
    ],
)
def test_a_stream_adds_up_to_the_whole_reply(client, options):
    request = {"model": "tiny", "prompt": ROBOT, "seed": 4, "max_tokens": 40, "logprobs": 2}
    whole = client.completions.create(**request | options)
    *chunks, last = client.completions.create(
        **request | options, stream=True, stream_options={"include_usage": True}
    )
    parts = defaultdict(list)
    for chunk in chunks:
        assert chunk.usage is None
        parts[chunk.choices[0].index].append(chunk.choices[0])
    assert len({choice.text for choice in whole.choices}) == len(parts) == len(whole.choices)
    for choice in whole.choices:
        own = parts[choice.index]
        assert "".join(part.text for part in own) == choice.text
        endings = [part.finish_reason for part in own]
        assert endings == [None] * (len(own) - 1) + [choice.finish_reason]
        for field, values in choice.logprobs:
            assert [value for part in own for value in getattr(part.logprobs, field)] == values
    assert last.choices == [] and accepted(last) > 0
    assert last.usage.total_tokens == whole.usage.total_tokens
    assert last.usage.prompt_tokens == whole.usage.prompt_tokens


def test_continuous_usage(client):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = client.completions.create(
        model="tiny", prompt=ROBOT, stream=True, stream_options=options, logprobs=0, extra_body=LONG
    )
    count = 0
    for chunk in chunks:
        count += sum(len(choice.logprobs.tokens) for choice in chunk.choices)
        assert chunk.usage.completion_tokens == count
    assert count == 16


def test_the_first_and_last_chunks_do_not_wait_for_the_interval(tiny, offline):
    with serve_thread(tiny, min_chunk_interval=1000) as server:
        server.turnstile.allow(1)
        chunks = server.client().completions.create(
            model=tiny, prompt="red", temperature=0, stream=True, logprobs=0, extra_body=LONG
        )
        first = next(chunks).choices[0]
        server.turnstile.allow()
        (last,) = (chunk.choices[0] for chunk in chunks)
    assert (len(first.logprobs.tokens), len(last.logprobs.tokens)) == (1, 15)
    assert first.text + last.text == answer(offline, "red", greedy(max_tokens=16)).text


def test_unseeded_requests_differ(server):
    replies = [server.complete(prompt=ROBOT, temperature=1) for _ in range(20)]
    assert len({reply["choices"][0]["text"] for reply in replies}) > 10
    assert sum(map(accepted, replies)) > 0


def test_64_async_clients_get_what_they_would_alone(server, offline):
    prompts = [random_prompt(5 + 2 * i, seed=i) for i in range(64)]

    async def ask(client, i):
        request = {"prompt": prompts[i]["prompt_token_ids"], "max_tokens": 8 + i % 20, "seed": i}
        chunks = await client.completions.create(
            model="tiny", **request, stream=True, extra_body=LONG
        )
        return [chunk async for chunk in chunks]

    async def ask_all():
        async with server.client(openai.AsyncOpenAI) as client:
            return await asyncio.gather(*(ask(client, i) for i in range(64)))

    streams = asyncio.run(ask_all())
    for i, chunks in enumerate(streams):
        alone = answer(offline, prompts[i], greedy(temperature=1, seed=i, max_tokens=8 + i % 20))
        assert "".join(chunk.choices[0].text for chunk in chunks) == alone.text
    assert sum(accepted(chunks[-1]) for chunks in streams) > 0


def test_context_edge(tiny):
    flags = ("--speculative-model", tiny, "--num-speculative-tokens", 5, "--max-model-len", 64)
    with serve_process(tiny, *flags) as server:
        lengths = [*range(55, 64)] * 2
        replies = [server.complete(prompt=random_prompt(n)["prompt_token_ids"]) for n in lengths]
        assert {reply["usage"]["total_tokens"] for reply in replies} == {64}
        assert sum(map(accepted, replies)) > 0
        refusal = server.http.post("/v1/completions", json={"prompt": [5] * 65})
        assert refusal.status_code == 400 and "64 tokens" in refusal.text
        assert server.complete(prompt=ROBOT, max_tokens=None)["usage"]["total_tokens"] == 64


def test_each_request_sets_its_own_draft_length(automatic_server):
    async def ask_all():
        async with automatic_server.client(openai.AsyncOpenAI) as client:
            request = {"model": "tiny", "prompt": CYCLE, "temperature": 0, "max_tokens": 200}
            bodies = [LONG | {"num_speculative_tokens": k} for k in (0, 2, None)]
            calls = [client.completions.create(**request, extra_body=body) for body in bodies]
            return await asyncio.gather(*calls)

    replies = asyncio.run(ask_all())
    assert len({reply.choices[0].text for reply in replies}) == 1
    off, two, automatic = (reply.metrics["speculative_decoding"] for reply in replies)
    assert off["num_draft_tokens"] == 0
    assert two["num_accepted_draft_tokens"] > 0 and len(two["acceptance_histogram"]) == 3
    assert two["num_draft_tokens"] <= 2 * two["num_spec_steps"]
    assert [m["num_spec_tokens"] for m in (off, two, automatic)] == [0, 2, None]
    with pytest.raises(openai.BadRequestError, match="num_speculative_tokens"):
        automatic_server.client().completions.create(
            model="tiny", prompt="a", extra_body={"num_speculative_tokens": -1}
        )
