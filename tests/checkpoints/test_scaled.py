"""FP8, FP4 and W8A8 checkpoints, against transformers on floats with the same values."""

import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from forerun import LLM
from forerun.backends.backend import Precision
from forerun.backends.native.weights import packed_bytes
from forerun.checkpoints.repository import Repository
from forerun.errors import ModelError, OptionError
from forerun.models.source import ModelSource
from support.architectures import eager_oracle, edit_tensors, write_model
from support.families import shrunk_config, write_random
from support.logits import our_logits
from support.models import oracle_logits
from support.runs import answer, drafted, greedy, plain, random_prompt, shared_path
from support.scaled_formats import fp8, int8, is_projection, mxfp4, nvfp4, write_scaled

TOKENS = random_prompt(24)["prompt_token_ids"]
BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [64, 32]}


def modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"]}


def group(stored_format, targets=("Linear",), **weights):
    activations = {"num_bits": 8, "dynamic": True}
    fields = {"targets": targets, "weights": weights, "input_activations": activations}
    return fields | {"format": stored_format}


def compressed(stored_format, **weights):
    settings = {"quant_method": "compressed-tensors", "format": stored_format}
    return settings | {"config_groups": {"a": group(None, **weights)}, "ignore": ["lm_head"]}


def floats_of(stored_format, bits, strategy, **more):
    return compressed(stored_format, num_bits=bits, type="float", strategy=strategy, **more)


def w8a8(strategy, **more):
    return compressed("int-quantized", num_bits=8, strategy=strategy, **more)


# The quantizer, the settings and the format in memory.
FORMATS = {
    "fp8 blocks": (fp8((64, 32), "weight_scale_inv"), BLOCKS, "fp8"),
    "fp8 exponents": (fp8((64, 32), "weight_scale_inv", exponents=True), BLOCKS, "fp8"),
    "fp8 tensor": (fp8((0, 0), shaped=torch.squeeze), {"quant_method": "fp8"}, "fp8"),
    "fbgemm": (fp8((1, 0)), {"quant_method": "fbgemm_fp8"}, "fp8"),
    "modelopt fp8": (fp8((0, 0), shaped=torch.squeeze), modelopt("FP8"), "fp8"),
    "modelopt blocks": (
        fp8((128, 128), shaped=lambda scales: scales[:, None, :, None]),
        modelopt("FP8_PB_WO"),
        "fp8",
    ),
    "modelopt nvfp4": (nvfp4(True), modelopt("NVFP4"), "nvfp4"),
    "modelopt mxfp4": (mxfp4("weight"), modelopt("W4A8_MXFP4_FP8"), "mxfp4"),
    "compressed fp8": (fp8((1, 0)), floats_of("float-quantized", 8, "channel"), "fp8"),
    "compressed blocks": (
        fp8((32, 64)),
        floats_of("float-quantized", 8, "block", block_structure=[32, 64]),
        "fp8",
    ),
    "compressed nvfp4": (
        nvfp4(False),
        floats_of("nvfp4-pack-quantized", 4, "tensor_group", group_size=16),
        "nvfp4",
    ),
    "compressed mxfp4": (
        mxfp4("weight_packed"),
        floats_of("mxfp4-pack-quantized", 4, "group", group_size=32),
        "mxfp4",
    ),
    "w8a8": (int8((1, 0)), w8a8("channel"), "int8"),
    "w8a8 tensor": (int8((0, 0), zero=-9), w8a8("tensor", symmetric=False), "int8"),
}


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    """Neither width is a whole number of NVFP4's blocks, nor of FP8's usual ones."""
    return write_model(tmp_path_factory.mktemp("floats"), "llama", intermediate_size=160)


def write(source, folder, name, covers=is_projection):
    quantize, settings, _ = FORMATS[name]
    return write_scaled(source, folder, lambda module: covers(module) and quantize, settings)


def assert_equals_its_twin(quantized, twin, caplog, oracle=eager_oracle):
    """Returns the formats in memory, and each quantized matrix's bytes: by the config alone, and
    by the tensors."""
    llm = plain(str(quantized), dtype="float32", max_model_len=64)
    assert "ignored" not in caplog.text
    expected = oracle_logits(oracle(twin), TOKENS)
    np.testing.assert_allclose(our_logits(llm, TOKENS, 20), expected, atol=5e-4)
    source = llm._engine.target.source
    outlined, found = (
        {m.name: packed_bytes(m, Precision()) for m in matrices if m.quant_spec}
        for matrices in (source._outline_matrices, source._opened[1].matrices)
    )
    return (
        {m.quant_spec.format for m in source._opened[1].matrices if m.quant_spec},
        outlined,
        found,
    )


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_keeps_its_values_and_its_width(floats, tmp_path, caplog, name):
    formats, outlined, found = assert_equals_its_twin(*write(floats, tmp_path, name), caplog)
    assert formats == {FORMATS[name][2]} and len(found) == 21 and outlined == found


def test_matrices_over_one_input_each_keep_their_own_format(floats, tmp_path, caplog, backend):
    names = {"q": "compressed nvfp4", "k": "compressed fp8", "gate": "compressed mxfp4"}
    names["up"] = "w8a8"
    settings = {"quant_method": "compressed-tensors", "format": "mixed-precision"}
    settings["config_groups"] = {
        part: FORMATS[name][1]["config_groups"]["a"]
        | {"targets": [f"re:.*{part}_proj"], "format": FORMATS[name][1]["format"]}
        for part, name in names.items()
    }

    def quantizer_of(module):
        name = names.get(module.rpartition(".")[2].removesuffix("_proj"))
        return name and FORMATS[name][0]

    quantized, twin = write_scaled(floats, tmp_path, quantizer_of, settings)
    formats, *_ = assert_equals_its_twin(quantized, twin, caplog)
    assert formats == {"nvfp4", "fp8", "mxfp4", "int8"}

    prompt, params = random_prompt(20), greedy(logprobs=2)
    completion = answer(drafted(str(quantized), str(twin), 3, **backend.steady), prompt, params)
    expected = answer(plain(str(quantized), **backend.steady), prompt, params)
    assert backend.essence(completion) == backend.essence(expected)
    assert completion.spec_decode_metrics.num_accepted_draft_tokens > 0


def test_modelopt_s_side_file_alone_is_enough(floats, tmp_path, caplog):
    side = {"producer": {"name": "modelopt"}}
    side["quantization"] = {"quant_algo": "NVFP4", "group_size": 16, "kv_cache_quant_algo": "FP8"}
    side["quantization"]["exclude_modules"] = ["lm_head", "model.layers.1.mlp*"]

    def quantizer_of(module):
        return is_projection(module) and ".1.mlp" not in module and nvfp4(True)

    pair = write_scaled(floats, tmp_path, quantizer_of, side, "hf_quant_config.json")
    assert len(assert_equals_its_twin(*pair, caplog)[1]) == 18
    plain(str(pair[0]), quantization="modelopt_fp4")
    with pytest.raises(OptionError, match="stored as modelopt, and is not quantized twice"):
        LLM(str(pair[0]), quantization="int4")


@pytest.mark.parametrize(
    ("model_type", "name"),
    [
        ("deepseek_v3", "fp8 blocks"),
        ("qwen3_next", "fp8 blocks"),
        ("gemma4_text", "fp8 blocks"),
        ("nemotron_h", "modelopt fp8"),
    ],
)
def test_a_family_s_split_matrices(tmp_path, caplog, model_type, name):
    original = write_model(tmp_path / "floats", model_type)
    assert assert_equals_its_twin(*write(original, tmp_path, name), caplog)[0] == {"fp8"}


@pytest.mark.parametrize("name", ["fp8 blocks", "modelopt nvfp4"])
def test_experts_in_stacks(tmp_path, caplog, name):
    original = write_model(tmp_path / "floats", "qwen3_moe", moe_intermediate_size=48)
    stacked = eager_oracle(original).state_dict()  # transformers saves them one by one
    assert stacked["model.layers.0.mlp.experts.gate_up_proj"].ndim == 3
    edit_tensors(original, lambda _: stacked)
    found = assert_equals_its_twin(*write(original, tmp_path, name), caplog)[2]
    assert "model.layers.2.mlp.experts.8.up_proj" in found


def test_the_shards_of_an_n_gram_table_share_one_scale(tmp_path, caplog):
    def quantize(weight):
        codes = (weight * 64).to(torch.float8_e4m3fn)
        return {"weight": codes}, codes.float() / 64

    original = write_model(tmp_path / "floats", "qwen4_moe_text")
    pair = write_scaled(original, tmp_path, lambda name: ".shard_" in name and quantize, BLOCKS)
    tensors = load_file(pair[0] / "model.safetensors")
    table = next(name for name in tensors if ".shard_0" in name).partition(".shard_")[0]
    tensors[f"{table}.weight_scale"] = torch.tensor([1 / 64], dtype=torch.bfloat16)
    save_file(tensors, pair[0] / "model.safetensors")
    ours, expected = (our_logits(plain(str(path), dtype="float32"), TOKENS, 20) for path in pair)
    np.testing.assert_array_equal(ours, expected)
    assert "ignored" not in caplog.text


def test_a_published_mixture_under_a_multimodal_prefix(tmp_path, caplog):
    sizes = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "num_hidden_layers": 4}
    sizes |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "moe_intermediate_size": 32}
    config = shrunk_config("Qwen3.6-35B-A3B-NVFP4", shared_expert_intermediate_size=48, **sizes)
    config["text_config"]["layer_types"] = config["text_config"]["layer_types"][:4]
    settings = config.pop("quantization_config")
    model = write_random(tmp_path / "floats", config)

    def quantizer_of(module):
        listed = settings["quantized_layers"].get(re.sub(r"(?<=\.experts)\..*", "", module))
        return listed and (fp8((0, 0)) if listed["quant_algo"] == "FP8" else nvfp4(True))

    def oracle(twin):
        return type(model).from_pretrained(twin, dtype=torch.float32, attn_implementation="eager")

    pair = write_scaled(tmp_path / "floats", tmp_path, quantizer_of, settings)
    formats, outlined, found = assert_equals_its_twin(*pair, caplog, oracle)
    assert formats == {"fp8", "nvfp4"} and "lm_head" in found and outlined == found


@pytest.mark.parametrize(
    ("name", "gigabytes"),
    [
        ("Qwen3-30B-A3B-FP8", 29.9 * (1 + 4 / 128) + 0.62 * 2),
        ("Gemma-4-31B-IT-NVFP4", 20.8 * 4.5 / 8 + 9.9 * 2),
    ],
)
def test_a_published_model_is_sized_before_its_download(name, gigabytes):
    source = ModelSource(Repository(str(shared_path(f"data/configs/{name}"))))
    size = sum(packed_bytes(matrix, Precision()) for matrix in source._outline_matrices)
    assert size == pytest.approx(gigabytes * 1e9, rel=0.02)


@pytest.mark.parametrize(
    ("name", "part", "byte"),
    [
        ("fp8 blocks", "weight", 0xFF),
        ("fp8 blocks", "weight", 0x7F),
        ("fp8 blocks", "weight_scale_inv", 0xFF),
        ("modelopt nvfp4", "weight_scale", 0x7F),
        ("compressed nvfp4", "weight_global_scale", 0),
        ("compressed mxfp4", "weight_scale", 0xFF),
    ],
)
def test_a_value_that_cannot_be_names_its_file(floats, tmp_path, name, part, byte):
    path = write(floats, tmp_path, name)[0] / "model.safetensors"
    tensors = load_file(path)
    tensors[f"model.layers.1.mlp.up_proj.{part}"].view(torch.uint8).ravel()[-4:] = byte
    save_file(tensors, path)
    with pytest.raises(ModelError, match=f"{path} is truncated or damaged"):
        LLM(str(path.parent))


@pytest.mark.parametrize(
    ("scale", "complaint"), [(None, "lacks the tensor"), (torch.ones(3, 2), r"as \[3, 2\]")]
)
def test_scales_that_are_missing_or_misshapen_are_named(floats, tmp_path, scale, complaint):
    path = write(floats, tmp_path, "fp8 blocks")[0] / "model.safetensors"
    tensors = load_file(path) | {"model.layers.1.mlp.up_proj.weight_scale_inv": scale}
    save_file({name: value for name, value in tensors.items() if value is not None}, path)
    with pytest.raises(ModelError, match=complaint):
        LLM(str(path.parent))
