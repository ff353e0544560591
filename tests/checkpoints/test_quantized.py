import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

from forerun import LLM
from forerun.backends.native.backend import NativeBackend
from forerun.checkpoints.repository import Repository
from forerun.errors import ModelError, OptionError
from forerun.models.source import ModelSource
from support.architectures import eager_oracle, edit_json, write_model
from support.logits import our_logits
from support.models import oracle_logits
from support.quantizers import write_quantized
from support.runs import answer, drafted, essence, greedy, plain, random_prompt, shared_path

TOKENS = random_prompt(24)["prompt_token_ids"]
UPSTREAM = [
    "gptq-int4",
    "gptq-int4-asym-desc-act",
    "gptq-int8",
    "awq-int4",
    "compressed-tensors-w4a16",
]
CASES = [
    ("llama", "gptq", {"symmetric": True}),
    ("llama", "gptq", {"group_size": 64, "reordered": True}),
    ("llama", "gptq", {"group_size": -1, "reordered": True}),
    ("llama", "gptq", {"bits": 8, "group_size": 16, "checkpoint_format": "gptq_v2"}),
    ("llama", "gptq", {"bits": 8, "reordered": True}),
    ("mixtral", "gptq", {"reordered": True}),
    ("opt", "gptq", {"group_size": 128}),
    ("qwen2", "awq", {}),
    ("phi3", "awq", {"group_size": 64}),
    ("qwen3_moe", "compressed-tensors", {"symmetric": True, "scale_type": ml_dtypes.bfloat16}),
    ("llama", "compressed-tensors", {"reordered": True}),
    ("llama", "compressed-tensors", {"bits": 8, "group_size": -1}),
]


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("floats"), "llama")


@pytest.fixture
def gptq(floats, tmp_path):
    return write_quantized(floats, tmp_path, "gptq", reordered=True)[0]


@pytest.mark.parametrize("name", UPSTREAM)
def test_checkpoints_from_the_upstream_tools_give_their_logits(backend, name, caplog):
    folder = shared_path(f"data/checkpoints/{name}")
    prompt = json.loads((folder / "expected.json").read_text())["prompt"]
    ours = our_logits(plain(str(folder), dtype="float32"), prompt, prefill=10)
    np.testing.assert_allclose(
        ours, load_file(folder / "expected.safetensors")["logits"], atol=1e-4
    )
    assert "does not call for" not in caplog.text


@pytest.mark.parametrize("name", UPSTREAM)
def test_the_config_alone_gives_the_size_in_memory(name):
    source, backend = (
        ModelSource(Repository(str(shared_path(f"data/checkpoints/{name}")))),
        NativeBackend(1),
    )
    precision = source.precision("auto", None)
    loaded = list(source.load(backend, precision).matrices)
    assert source.weight_bytes(backend, precision) == backend.weight_bytes(loaded, precision)
    assert sum(matrix.quant_spec is not None for matrix in loaded) == 14


@pytest.mark.parametrize(("model_type", "method", "options"), CASES, ids=str)
def test_every_value_is_kept(backend, tmp_path, model_type, method, options):
    source = write_model(tmp_path / "source", model_type)
    quantized, twin = write_quantized(source, tmp_path, method, **options)
    llm = plain(str(quantized), dtype="float32", quantization=method)
    expected = oracle_logits(eager_oracle(twin), TOKENS)
    np.testing.assert_allclose(our_logits(llm, TOKENS, 20), expected, atol=3e-4)

    # The usual kernels round their activations or their KV.
    fast = our_logits(plain(str(quantized)), TOKENS, 20)
    assert 0 < np.median(np.abs(fast - expected)) < 0.03 * expected.std()


def test_the_floats_of_a_quantized_matrix_are_its_values(floats, tmp_path):
    quantized, twin = write_quantized(floats, tmp_path, "gptq", reordered=True)
    expected = load_file(twin / "model.safetensors")
    for matrix in plain(str(quantized))._engine.runner.weights.matrices:
        np.testing.assert_allclose(matrix.read(), expected[f"{matrix.name}.weight"], atol=1e-6)


@pytest.mark.parametrize("length", [1, 3, 8])
def test_a_quantized_pair_keeps_the_tokens_and_the_drafter_as_it_is(
    gptq, floats, tmp_path, length, caplog
):
    awq, _ = write_quantized(floats, tmp_path / "awq", "awq")
    prompt, params = random_prompt(20), greedy(logprobs=2)
    expected = essence(answer(plain(str(gptq)), prompt, params))
    for drafter in (str(awq), "[self]"):
        completion = answer(drafted(str(gptq), drafter, length), prompt, params)
        assert essence(completion) == expected
        assert completion.spec_decode_metrics.num_accepted_draft_tokens > 0
    assert f"{awq} (awq)" in caplog.text
    assert "the target in gptq" in caplog.text


def test_settings_beside_the_config_and_any_file_name_are_found(gptq):
    expected = our_logits(plain(str(gptq)), TOKENS, 20)
    settings = {"bits": 4, "group_size": 32, "desc_act": True, "sym": False}
    (gptq / "quantize_config.json").write_text(json.dumps(settings))
    edit_json(gptq / "config.json", without=["quantization_config"])
    (gptq / "model.safetensors").rename(gptq / "llama-4bit-32g.act-order.safetensors")
    np.testing.assert_array_equal(our_logits(plain(str(gptq)), TOKENS, 20), expected)

    (gptq / "other.safetensors").touch()
    with pytest.raises(ModelError, match="holds both"):
        plain(str(gptq))


def test_the_option_only_confirms_the_format(gptq, floats):
    plain(str(gptq), quantization="gptq_marlin")
    with pytest.raises(OptionError, match="stored as gptq, not awq"):
        LLM(str(gptq), quantization="awq")
    with pytest.raises(OptionError, match="stored as float32, not gptq"):
        LLM(floats, quantization="gptq")
    with pytest.raises(OptionError, match="not quantized twice"):
        LLM(str(gptq), quantization="int4")
    with pytest.raises(OptionError, match="not quantized twice"):
        LLM(floats, speculative_model=str(gptq), speculative_model_quantization="int8")


def test_a_checkpoint_too_large_for_memory_is_not_told_to_quantize(gptq):
    edit_json(
        gptq / "config.json", intermediate_size=2**20, num_hidden_layers=32, hidden_size=2**16
    )
    with pytest.raises(ModelError, match=r"is too large.*; use a smaller model"):
        LLM(str(gptq))


ROTATED = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
ROTATED["transform_config"] = {"config_groups": {"u": {"type": "hadamard"}}}


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"bits": 3}, "3-bit weights"),
        ({"bits": 8}, r"qweight as \[12, 48\]"),
        ({"group_size": 48}, "groups of 48"),
        ({"sym": True}, "zero points of .* disagree"),
        ({"desc_act": False}, "group indices of .* disagree"),
        ({"checkpoint_format": "marlin"}, "must be one of gptq, gptq_v2"),
        ({"dynamic": {"+:.*mlp.*": {"bits": 8}}}, "sets dynamic"),
        ({"dynamic": {"-:(": {}}}, "dynamic has a bad pattern"),
        ({"adapter": {"name": "lora"}}, "sets adapter"),
        ({"quant_method": "awq", "version": "gemv"}, "sets version to gemv"),
        ({"quant_method": "compressed-tensors", "format": "marlin-24"}, "pack-quantized"),
        (ROTATED, "sets transform_config"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "sets fmt"),
        ({"quant_method": "fp8", "weight_block_size": [128, 48]}, "sets weight_block_size"),
        ({"quant_method": "bitsandbytes"}, "quantized with bitsandbytes"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(gptq, changes, complaint):
    settings = json.loads((gptq / "config.json").read_text())["quantization_config"]
    edit_json(gptq / "config.json", quantization_config=settings | changes)
    with pytest.raises(ModelError, match=complaint):
        LLM(str(gptq))


def assert_equals_its_twin(quantized, twin):
    ours = our_logits(plain(str(quantized), dtype="float32"), TOKENS, 20)
    np.testing.assert_allclose(ours, oracle_logits(eager_oracle(twin), TOKENS), atol=3e-4)


def test_gptq_may_leave_some_modules_as_floats(floats, tmp_path, caplog):
    def covers(module):
        return ".layers." in module and ".mlp." not in module

    notes = {"meta": {"quantizer": ["gptqmodel:2"]}, "damp_percent": 0.01, "novel_shift": 2}
    assert_equals_its_twin(
        *write_quantized(
            floats, tmp_path, "gptq", covers=covers, dynamic={"-:.*mlp.*": {}}, **notes
        )
    )
    assert "are ignored: quantization_config.novel_shift." in caplog.text


def test_a_tied_model_s_quantized_head_is_used(floats, tmp_path):
    def covers(module):
        return "embed" not in module

    quantized, twin = write_quantized(floats, tmp_path, "gptq", covers=covers, lm_head=True)
    edit_json(quantized / "config.json", tie_word_embeddings=True)
    assert_equals_its_twin(quantized, twin)


@pytest.mark.parametrize("chosen", ["awq[4]", "awq[4].safetensors"])
def test_naming_one_of_two_files_as_advised(floats, tmp_path, chosen):
    awq, twin = write_quantized(floats, tmp_path, "awq")
    edit_json(awq / "config.json", without=["quantization_config"])
    (awq / "quant_config.json").write_text('{"w_bit": 4, "q_group_size": 32, "zero_point": true}')
    (awq / "model.safetensors").rename(awq / "awq[4].safetensors")
    (awq / "other.safetensors").touch()
    with pytest.raises(ModelError, match=r"as model_file_base_name in quantize_config\.json"):
        LLM(str(awq))
    (awq / "quantize_config.json").write_text(json.dumps({"model_file_base_name": chosen}))
    assert_equals_its_twin(awq, twin)


def test_an_algorithm_of_modelopt_that_is_not_read_is_named(gptq):
    edit_json(gptq / "config.json", without=["quantization_config"])
    (gptq / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "INT4_AWQ"}}')
    with pytest.raises(ModelError, match="quantized with ModelOpt's INT4_AWQ"):
        LLM(str(gptq))
