"""Embeddings, and the routes that generate nothing."""

import numpy as np
import openai
import pytest
import torch
import transformers

import forerun
from support.models import CYCLE


@pytest.mark.parametrize("encoding", [{}, {"encoding_format": "float"}])
def test_embeddings_are_the_oracles_last_states(server, client, tiny_oracle, encoding):
    texts = [CYCLE, "the quick brown fox", CYCLE]
    # Left to itself, the client asks for base64 and decodes it.
    reply = client.embeddings.create(model="tiny", input=texts, **encoding)
    ids = [server.post("/tokenize", prompt=text)["tokens"] for text in texts]
    for tokens, item in zip(ids, reply.data, strict=True):
        with torch.no_grad():
            state = tiny_oracle.model(torch.tensor([tokens])).last_hidden_state[0, -1]
        np.testing.assert_allclose(item.embedding, state / state.norm(), atol=1e-4)
    assert reply.usage.prompt_tokens == sum(map(len, ids))


def test_embeddings_say_how_to_turn_them_on(plain_server):
    with pytest.raises(openai.BadRequestError, match="--task embed"):
        plain_server.client().embeddings.create(model="tiny", input="a")


def test_models_version_health_and_docs(server, client):
    assert [(m.id, m.max_model_len) for m in client.models.list()] == [
        ("tiny", 256),
        ("alias", 256),
    ]
    assert client.models.retrieve("alias").id == "alias"
    assert server.complete(prompt="a", model="alias")["model"] == "alias"
    assert server.http.get("/version").json() == {"version": forerun.__version__}
    assert server.http.get("/health").status_code == 200
    assert "/openapi.json" in server.http.get("/docs").text


def test_tokenize_and_detokenize(server, tiny):
    text = "the lazy 🦊\n"
    oracle = transformers.AutoTokenizer.from_pretrained(tiny)
    tokens = oracle.encode(text)
    assert server.post("/tokenize", prompt=text, return_token_strs=True) == {
        "tokens": tokens,
        "token_strs": oracle.tokenize(text),
        "count": len(tokens),
        "max_model_len": 256,
    }
    assert server.post("/detokenize", tokens=tokens) == {"prompt": text}


def test_capabilities_follow_the_drafter(server):
    before = server.http.get("/v1/capabilities").json()
    figures = server.complete(prompt=CYCLE, max_tokens=32)["metrics"]["speculative_decoding"]
    after = server.http.get("/v1/capabilities").json()
    old, new = ({d["name"]: d for d in c["speculation"]["drafters"]} for c in (before, after))
    name = "num_accepted_draft_tokens"
    assert new["model"][name] - old["model"][name] == figures[name] > 0
    assert new["model"]["state"] == "active"
    assert after["speculation"]["acceptance_rule"] == "exact"
    assert after["limits"]["max_model_len"] == 256
    assert "top_logprobs" in after["fields"]["chat"] and "audio" in after["fields"]["unsupported"]


def test_metrics_move_by_what_the_reply_reports(server):
    def read():
        return {
            "prompt": server.metric("prompt_tokens_total", model_name="tiny"),
            "generated": server.metric("generation_tokens_total"),
            "drafts": server.metric("spec_decode_num_drafts_total"),
            "drafted": server.metric("spec_decode_num_draft_tokens_total"),
            "accepted": server.metric("spec_decode_num_accepted_tokens_total"),
            "first": server.metric("spec_decode_num_accepted_tokens_per_pos_total", position="0"),
            "emitted": server.metric("spec_decode_num_emitted_tokens_total"),
            "ended": server.metric("request_success_total", finished_reason="length"),
            "waits": server.metric("time_to_first_token_seconds_count"),
            "lengths": server.metric("request_generation_tokens_sum"),
        }

    before = read()
    reply = server.complete(prompt=CYCLE, max_tokens=32, n=2)
    figures = reply["metrics"]["speculative_decoding"]
    assert {name: value - before[name] for name, value in read().items()} == {
        "prompt": reply["usage"]["prompt_tokens"],
        "generated": 64,
        "drafts": figures["num_spec_steps"],
        "drafted": figures["num_draft_tokens"],
        "accepted": figures["num_accepted_draft_tokens"],
        "first": sum(figures["acceptance_histogram"][1:]),
        "emitted": figures["num_accepted_draft_tokens"] + figures["num_spec_steps"],
        "ended": 2,
        "waits": 1,
        "lengths": 64,
    }
    assert figures["num_accepted_draft_tokens"] > 0
    assert server.metric("kv_cache_usage_perc") == server.metric("num_requests_running") == 0
