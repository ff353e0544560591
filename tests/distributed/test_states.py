"""Ranks that hold recurrent states and several pools of KV, under trees of drafts."""

import pytest

from forerun import LLM
from forerun.distributed.ranks import Ranks
from support.architectures import write_model
from support.runs import answer, greedy, random_prompt, use_free_rows

FP32 = {"backend": "torch", "device": "cpu", "dtype": "float32", "threads": 1}
FP32 |= {"num_gpu_blocks_override": 64}


@pytest.mark.parametrize(
    ("model_type", "order"), [("qwen3_5_moe_text", "replay"), ("gemma4_text", "gather")]
)
def test_every_rank_follows_the_accepted_path(tmp_path, tiny, monkeypatch, model_type, order):
    orders, tell = [], Ranks.tell
    monkeypatch.setattr(Ranks, "tell", lambda *a, **own: orders.append(a[1]) or tell(*a, **own))
    model, prompt = write_model(tmp_path, model_type), random_prompt(20)
    params = greedy(
        max_tokens=40, logprobs=1, temperature=1, seed=1, allowed_token_ids=[40, 41, 42]
    )
    llm = use_free_rows(LLM(model, tensor_parallel_size=2, speculative_model=tiny, **FP32))
    try:
        ours = answer(llm, prompt, params)
    finally:
        llm._engine.target.ranks.close()
    plain = answer(LLM(model, num_speculative_tokens=0, **FP32), prompt, params)
    assert ours.token_ids == plain.token_ids
    assert ours.cumulative_logprob == pytest.approx(plain.cumulative_logprob, abs=1e-3)
    assert order in orders and ours.spec_decode_metrics.num_accepted_draft_tokens > 0
