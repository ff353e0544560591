import numpy as np
import pytest

from forerun import LLM, ForerunError
from support.logits import our_logits
from support.runs import answer, drafted, essence, greedy, plain, random_prompt, use_free_rows


def test_it_stays_near_the_logits_of_float_kv(tiny):
    tokens = random_prompt(80)["prompt_token_ids"]
    rounded = our_logits(plain(tiny, kv_cache_dtype="int8"), tokens, 60)
    exact = our_logits(plain(tiny), tokens, 60)
    assert 1e-4 < np.linalg.norm(rounded - exact) / np.linalg.norm(exact) < 0.05


def test_a_budget_holds_nearly_twice_the_tokens(tiny):
    def blocks(**options):
        llm = plain(tiny, dtype="bfloat16", kv_cache_memory_bytes=1 << 22, **options)
        return llm._engine.stats().kv_blocks

    assert 1.55 < blocks(kv_cache_dtype="int8") / blocks() < 2


@pytest.mark.parametrize("drafter", ["near", "[self]"])
def test_drafts_leave_its_tokens_unchanged(request, tiny, drafter):
    drafter = request.getfixturevalue(drafter) if drafter == "near" else drafter
    prompt, params = random_prompt(50), greedy(logprobs=2)
    llm = use_free_rows(drafted(tiny, drafter, None, kv_cache_dtype="int8", block_size=5))
    completion = answer(llm, prompt, params)
    expected = answer(plain(tiny, kv_cache_dtype="int8"), prompt, params)
    assert essence(completion) == essence(expected)
    assert completion.spec_decode_metrics.num_accepted_draft_tokens > 0


def test_the_torch_backend_refuses_it(tiny):
    with pytest.raises(ForerunError, match="native backend has an int8 KV"):
        LLM(tiny, backend="torch", kv_cache_dtype="int8")
