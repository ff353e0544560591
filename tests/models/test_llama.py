import numpy as np
import pytest
import torch

from forerun.backends.backend import Span
from support.logits import our_logits
from support.models import SMOL, load_oracle, oracle_logits, write_llama
from support.runs import answer, drafted, greedy, plain, random_prompt

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"tie_word_embeddings": True, "shard_size": "100KB"},
        {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"},
        {"num_key_value_heads": 6, "head_dim": 64},
        {"num_key_value_heads": 1, "head_dim": 8},
        {"rope_parameters": LLAMA3_ROPE},
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 10000.0, "factor": 2.0}},
        {"dtype": torch.bfloat16},
        {"dtype": torch.float16},
    ],
    ids=lambda variant: "-".join(variant) or "plain",
)
def test_logits_match_transformers_in_fp32(backend, tmp_path, variant):
    model = write_llama(tmp_path, **variant)
    tokens = random_prompt(270)["prompt_token_ids"]
    ours = our_logits(plain(model, dtype="float32"), tokens, prefill=250)
    np.testing.assert_allclose(ours, oracle_logits(load_oracle(model), tokens), atol=3e-4)


def test_every_instruction_set_matches_transformers(tiny, tiny_oracle, isa):
    tokens = random_prompt(40)["prompt_token_ids"]
    ours = our_logits(plain(tiny), tokens, prefill=33)
    np.testing.assert_allclose(ours, oracle_logits(tiny_oracle, tokens), atol=3e-4)


def dequantized(llm, matrix):
    """The weights as the kernels hold them, read back through the embedding operation."""
    runner = llm._engine.runner
    program = runner.backend.compile(lambda ops: [ops.embed(matrix)], runner.weights)
    return torch.tensor(runner.backend.to_numpy(program([Span(range(matrix.outputs), 0, [])])[0]))


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_a_quantized_model_matches_transformers_on_the_same_weights(
    backend, tiny, isa, quantization
):
    llm, oracle = plain(tiny, quantization=quantization, dtype="float32"), load_oracle(tiny)
    for matrix in llm._engine.runner.weights.matrices:
        oracle.get_submodule(matrix.name).weight.data = dequantized(llm, matrix)
    tokens = random_prompt(40)["prompt_token_ids"]
    np.testing.assert_allclose(
        our_logits(llm, tokens, 33), oracle_logits(oracle, tokens), atol=3e-4
    )


def test_a_real_model_gives_the_logits_and_text_of_transformers():
    llm = drafted(SMOL, "[self]", 3, dtype="float32")
    oracle, tokenizer = load_oracle(SMOL), llm.get_tokenizer()
    tokens = tokenizer.encode("The three primary colours are red, yellow and")
    expected = oracle.generate(torch.tensor([tokens]), max_new_tokens=16, do_sample=False)

    completion = answer(llm, tokenizer.decode(tokens), greedy(max_tokens=16))
    assert completion.token_ids == expected[0, len(tokens) :].tolist()
    assert completion.text == tokenizer.decode(completion.token_ids)
    assert completion.spec_decode_metrics.num_accepted_draft_tokens > 0
    np.testing.assert_allclose(our_logits(llm, tokens, 5), oracle_logits(oracle, tokens), atol=1e-3)
