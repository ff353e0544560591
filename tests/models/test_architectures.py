import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from forerun import LLM
from forerun.errors import ModelError, OptionError
from forerun.models.architectures import architectures
from support.architectures import (
    SETTINGS,
    SIZES,
    eager_oracle,
    edit_json,
    save_randomised,
    write_model,
)
from support.logits import our_logits
from support.models import oracle_logits
from support.runs import (
    answer,
    assert_all_accepted,
    drafted,
    greedy,
    plain,
    random_prompt,
)

TOKENS = random_prompt(90)["prompt_token_ids"]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LONGROPE = {
    "type": "longrope",
    "short_factor": np.linspace(1, 2, 12).tolist(),
    "long_factor": np.linspace(1, 30, 12).tolist(),
}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 32, "max_window_layers": 1}
VARIANTS = [
    *((model_type, {}) for model_type in SETTINGS),
    ("llama", {"rope_scaling": YARN}),
    ("llama", {"rope_scaling": YARN | {"beta_fast": 4, "beta_slow": 0.5, "truncate": False}}),
    ("llama", {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
    ("llama", {"rope_scaling": YARN | {"attention_factor": 1.5}}),
    ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}),
    ("llama", {"vocab_size": 32001, "head_dim": 128}),
    ("mistral", {"sliding_window": None, "head_dim": 80}),
    ("mixtral", {"sliding_window": 32, "num_experts_per_tok": 5}),
    ("qwen2", QWEN_WINDOW | {"tie_word_embeddings": True}),
    ("qwen3", QWEN_WINDOW | {"attention_bias": True}),
    ("qwen3_moe", QWEN_WINDOW | {"norm_topk_prob": True, "mlp_only_layers": [0]}),
    ("qwen3_moe", {"decoder_sparse_step": 2}),
    ("phi3", {"partial_rotary_factor": 0.75}),
    ("phi3", {"rope_scaling": LONGROPE, "original_max_position_embeddings": 128}),
    ("gemma2", {"head_dim": 256}),
    ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    ("opt", {"word_embed_proj_dim": 40, "do_layer_norm_before": False}),
    ("opt", {"enable_bias": False, "layer_norm_elementwise_affine": False}),
    ("opt", {"_remove_final_layer_norm": True, "tie_word_embeddings": False}),
    ("gpt2", {"vocab_size": 50257, "n_inner": 50, "scale_attn_by_inverse_layer_idx": True}),
    ("gpt2", {"scale_attn_weights": False}),
]


def assert_matches(model, oracle, **options):
    """In prefill and in decoding, both of which go past the window."""
    ours = our_logits(plain(str(model), dtype="float32", **options), TOKENS, prefill=50)
    np.testing.assert_allclose(ours, oracle_logits(oracle, TOKENS), atol=3e-4)


def test_every_architecture_is_tested():
    untested = set(architectures()) - set(SETTINGS)
    # The others wrap a text model, and their families' own tests load them.
    assert all("text_config" in transformers.CONFIG_MAPPING[name].sub_configs for name in untested)
    assert set(SETTINGS) <= set(architectures())


@pytest.mark.parametrize(
    ("model_type", "variant"), VARIANTS, ids=[f"{name}-{'-'.join(keys)}" for name, keys in VARIANTS]
)
def test_logits_match_transformers(backend, tmp_path, caplog, model_type, variant):
    model = write_model(tmp_path, model_type, **variant)
    assert_matches(model, eager_oracle(model))
    assert "ignored" not in caplog.text


@pytest.mark.parametrize(
    ("model_type", "older_keys"),
    [
        ("mixtral", {}),
        ("qwen2", QWEN_WINDOW | {"rope_theta": 300.0, "rope_scaling": YARN}),
        ("gemma2", {}),
        ("gemma3_text", {"sliding_window_pattern": 2, "rope_local_base_freq": 50.0}),
        ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    ],
)
def test_configs_from_before_transformers_5_mean_the_same(tmp_path, model_type, older_keys):
    write_model(tmp_path, model_type)
    newer_keys = ["rope_parameters", "layer_types", "_sliding_window_pattern"]
    edit_json(tmp_path / "config.json", without=newer_keys, **older_keys)
    assert_matches(tmp_path, eager_oracle(tmp_path))


@pytest.mark.parametrize(("model_type", "wrapper"), [("opt", "model."), ("gpt2", "transformer.")])
def test_a_pickle_without_the_wrapper_in_its_names_loads(tmp_path, model_type, wrapper):
    oracle = eager_oracle(write_model(tmp_path, model_type))
    tensors = load_file(tmp_path / "model.safetensors")
    bare = {name.removeprefix(wrapper): tensor for name, tensor in tensors.items()}
    torch.save(bare, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    (tmp_path / "model.safetensors").unlink()
    assert_matches(tmp_path, oracle)


def test_gemma_3_with_a_vision_model_runs_its_text_model(tmp_path, caplog):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 16}
    config = transformers.Gemma3Config(
        text_config=SIZES | SETTINGS["gemma3_text"], vision_config=vision, mm_tokens_per_image=4
    )
    model = save_randomised(transformers.Gemma3ForConditionalGeneration(config), tmp_path)
    assert_matches(model, eager_oracle(model))
    assert "ignored" not in caplog.text


def test_the_rope_scaling_option_stretches_the_context(tmp_path):
    write_model(tmp_path, "qwen2", max_position_embeddings=64, rope_theta=500.0)
    with pytest.raises(OptionError, match="context is 64"):
        plain(str(tmp_path), max_model_len=256)
    stretched = write_model(
        tmp_path / "stretched", "qwen2", rope_theta=500.0, rope_scaling=dict(YARN)
    )
    assert_matches(tmp_path, eager_oracle(stretched), rope_scaling=YARN, max_model_len=256)


def test_longrope_takes_its_long_factors_when_a_long_context_is_asked_for(tmp_path):
    model = write_model(
        tmp_path, "phi3", rope_scaling=LONGROPE, original_max_position_embeddings=64
    )
    assert_matches(model, eager_oracle(model), max_model_len=256)


@pytest.mark.parametrize("quantization", [None, "int4"])
@pytest.mark.parametrize("model_type", SETTINGS)
def test_drafts_and_batches_change_nothing(backend, tmp_path, model_type, quantization):
    model = write_model(tmp_path / "target", model_type)
    bad = write_model(tmp_path / "bad", model_type, seed=1)
    prompts = [random_prompt(length, seed=length) for length in (28, 32, 36)]
    params = greedy(
        max_tokens=100 if backend.bit_exact else 16, logprobs=2, temperature=1.0, seed=3
    )
    options = {"quantization": quantization, **backend.steady}
    off = plain(model, **options)
    expected = [backend.essence(answer(off, prompt, params)) for prompt in prompts]

    for drafter, length in [(model, 3), (bad, 3), (bad, None)]:
        llm = drafted(model, drafter, length, **options)
        completions = [out.outputs[0] for out in llm.generate(prompts, params, use_tqdm=False)]
        assert list(map(backend.essence, completions)) == expected
        for completion in completions:
            if drafter == model:
                assert_all_accepted(completion)
            elif length:
                metrics = completion.spec_decode_metrics
                assert metrics.num_accepted_draft_tokens < metrics.num_draft_tokens


def test_experts_match_transformers_on_every_instruction_set(tmp_path, isa):
    model = write_model(tmp_path, "mixtral", num_hidden_layers=1)
    assert_matches(model, eager_oracle(model))


@pytest.mark.parametrize("model_type", ["opt", "gpt2"])
def test_learned_positions_reach_the_end_of_the_context(backend, tmp_path, model_type):
    model = write_model(tmp_path / "target", model_type, max_position_embeddings=64)
    shorter = write_model(tmp_path / "shorter", model_type, max_position_embeddings=48)
    prompts = [random_prompt(length) for length in (40, 47, 48, 49, 63)]
    expected = [answer(plain(model), prompt, greedy()).token_ids for prompt in prompts]
    assert list(map(len, expected)) == [24, 17, 16, 15, 1]
    for drafter in (model, shorter):
        completions = [answer(drafted(model, drafter, 8), prompt, greedy()) for prompt in prompts]
        assert [completion.token_ids for completion in completions] == expected
        assert completions[0].spec_decode_metrics.num_draft_tokens > 0


def test_gpt2_with_distilgpt2_drafting_gives_the_greedy_text_of_transformers():
    name, prompt = "openai-community/gpt2", "The capital of France is a city that"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(prompt, return_tensors="pt")
    expected = eager_oracle(name).generate(**inputs, max_new_tokens=32, do_sample=False)

    completion = answer(drafted(name, "distilbert/distilgpt2", 4), prompt, greedy())
    assert prompt + completion.text == tokenizer.decode(expected[0])
    assert completion.spec_decode_metrics.num_accepted_draft_tokens > 0


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"model_type": "mamba"}, "unsupported model type 'mamba'.*gemma2.*mixtral.*qwen3_moe"),
        (
            {"quantization_config": {"quant_method": "hqq"}},
            "hqq.*gptq, awq, compressed-tensors, fp8",
        ),
        ({"intermediate_size": 64}, r"up_proj.weight as \[136, 96\].*\[64, 96\]"),
        ({"num_hidden_layers": 4}, "lacks the tensor model.layers.3"),
        ({"hidden_act": "xielu"}, "hidden_act must be one of"),
        ({"hidden_size": "wide"}, "hidden_size must be a whole number"),
        ({"rope_scaling": {"rope_type": "mrope"}}, "rotary scaling 'mrope'"),
        ({"rope_scaling": {"mrope_section": [1, 2]}}, "sets mrope_section"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 0}}, "must be above zero"),
        ({"layer_types": ["linear_attention"] * 3}, "layer_types"),
        ({"residual_multiplier": 0.2}, "sets residual_multiplier to 0.2, which is not implemented"),
        ({"use_bidirectional_attention": True}, "sets use_bidirectional_attention"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(tmp_path, changes, complaint):
    write_model(tmp_path, "llama")
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(ModelError, match=complaint):
        LLM(str(tmp_path))


def test_an_unused_tensor_is_reported(tmp_path, caplog):
    weights = tmp_path / "model.safetensors"
    write_model(tmp_path, "llama")
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    save_file(tensors | {"model.layers.0.mlp.up_proj.bias": torch.ones(136)}, weights)
    plain(str(tmp_path))
    assert "such as model.layers.0.mlp.up_proj.bias" in caplog.text
