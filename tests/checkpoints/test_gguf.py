import re
import shutil
import struct
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers

from forerun import LLM
from forerun.backends.backend import Precision, Span
from forerun.backends.native.backend import NativeBackend
from forerun.checkpoints.gguf.ggml_types import stored_tensor
from forerun.checkpoints.gguf.header import open_gguf
from forerun.checkpoints.repository import Repository
from forerun.checkpoints.weight_reader import WeightReader
from forerun.errors import ModelError, OptionError
from support.architectures import eager_oracle, write_model
from support.gguf_files import finish, requantized, write_gguf
from support.logits import our_logits
from support.models import CYCLE, oracle_logits
from support.runs import answer, drafted, essence, greedy, plain, random_prompt

TOKENS = random_prompt(50)["prompt_token_ids"]
GEMMA = {"query_pre_attn_scalar": 32}
# Where each type keeps its float16 scales, which random bytes would make infinite.
SCALE_BYTES = {"Q4_0": [0], "Q4_1": [0, 2], "Q5_0": [0], "Q5_1": [0, 2], "Q8_0": [0]}
SCALE_BYTES |= {"Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208]}
SCALE_BYTES |= {"Q2_K": [80, 82], "Q3_K": [108], "TQ1_0": [52], "TQ2_0": [64]}
SCALE_BYTES |= {name: [0] for name in ("IQ4_NL", "IQ4_XS", "IQ3_S", "IQ3_XXS", "IQ1_S")}
SCALE_BYTES |= {name: [0] for name in ("IQ2_S", "IQ2_XS", "IQ2_XXS")}
# Where the others keep the top bits of their scales, and a range for those bytes.
BYTE_SCALES = {"IQ1_M": (55, 16, 48), "MXFP4": (0, 118, 126), "NVFP4": (slice(4), 0, 127)}
SCALE_BYTES |= {name: [] for name in BYTE_SCALES}


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("floats"), "llama", intermediate_size=128)


@pytest.fixture
def q4(floats, tmp_path):
    return Path(write_gguf(floats, tmp_path / "tiny-Q4_0.gguf", "Q4_0"))


def random_blocks(name, *shape):
    """Blocks [..., bytes] for a tensor of this shape, and their values by the gguf package."""
    kind = gguf.GGMLQuantizationType[name]
    random, (block_weights, block_bytes) = np.random.default_rng(0), gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (*shape[:-1], shape[-1] // block_weights, block_bytes), "u1")
    for at in SCALE_BYTES[name]:
        scales = random.normal(0, 0.01, (*blocks.shape[:-1], 1)).astype(np.float16)
        blocks[..., at : at + 2] = scales.view(np.uint8)
    if name in BYTE_SCALES:
        place, low, high = BYTE_SCALES[name]
        blocks[..., place] = blocks[..., place] % (high - low) + low
    blocks = blocks.reshape(*shape[:-1], -1)
    return blocks, gguf.dequantize(blocks, kind)


def read_back(path, tensors):
    """Writes (bytes, type) or floats by name, and gives our tensors of that file."""
    writer = gguf.GGUFWriter(path, "llama")
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind and gguf.GGMLQuantizationType[kind])
    finish(writer)
    return open_gguf("a", [path]).tensors


def assert_is_loaded_as(tensor, expected):
    """Bit for bit by rows, and as a product. Returns the bits of a weight in memory."""
    layer = WeightReader("a", {"a.weight": stored_tensor(tensor)}).linear("a", *expected.shape)
    backend, (outputs, inputs) = NativeBackend(1), expected.shape
    weights = backend.load([layer.matrix], Precision(), lambda matrix: None)
    rows = backend.compile(lambda ops: [ops.embed(layer.matrix)], weights)
    np.testing.assert_array_equal(rows([Span(range(outputs), 0, [])])[0], expected)
    np.testing.assert_array_equal(stored_tensor(tensor).read_rows([5, 2]), expected[[5, 2]])

    x = np.random.default_rng(1).normal(size=(5, inputs)).astype(np.float32)
    product = backend.compile(lambda ops, x: [ops.linear(x, layer)], weights, input_widths=[inputs])
    error = product((), x)[0] - x @ expected.T
    assert np.linalg.norm(error) < 0.02 * np.linalg.norm(x @ expected.T)
    return (
        8
        * backend.weight_bytes([replace(layer.matrix, outputs=2**16)], Precision())
        / 2**16
        / inputs
    )


@pytest.mark.parametrize("name", SCALE_BYTES)
def test_blocks_keep_their_values_and_their_width(tmp_path, name):
    blocks, expected = random_blocks(name, 40, 512)
    tensor = read_back(tmp_path / "a.gguf", {"a.weight": (blocks, name)})["a.weight"]
    assert assert_is_loaded_as(tensor, expected) <= 1.08 * 8 * blocks.size / expected.size


@pytest.mark.parametrize(
    ("number", "block", "values"),
    [
        (41, [0, 0x38, 0b00000110, *[255] * 15], [-0.5, 0.5, 0.5, *[-0.5] * 5, *[0.5] * 120]),
        (42, [0, 0x38, 0b11100100, *[0b01010101] * 15], [-0.5, 0, 0.5, 1, *[0] * 60]),
        (43, [0x38, 0xC4, 0x01, 0x7E, *[0] * 28], [1, -3, 2**-9, 448, *[0] * 28]),
    ],
    ids=["Q1_0", "Q2_0", "F8_E4M3"],
)
def test_types_that_the_gguf_package_cannot_expand(tmp_path, number, block, values):
    header = b"GGUF" + struct.pack("<IQQQ1sIQQIQ", 3, 1, 0, 1, b"a", 2, len(values), 8, number, 0)
    (tmp_path / "a").write_bytes(header.ljust(96, b"\0") + bytes(block) * 8)
    assert_is_loaded_as(open_gguf("a", [tmp_path / "a"]).tensors["a"], np.float32([values] * 8))


def test_each_expert_gets_its_own_nvfp4_scale(tmp_path):
    (blocks, values), scales = random_blocks("NVFP4", 3, 40, 128), np.float32([0.3, 7, 1e-3])
    given = {"a.weight": (blocks, "NVFP4"), "a.scale": (scales, None)}
    tensors = read_back(tmp_path / "a.gguf", given | {"a.input_scale": (scales, None)})
    assert list(tensors) == ["a.weight"]
    for expert, own, scale in zip(tensors["a.weight"].unstacked(), values, scales, strict=True):
        assert_is_loaded_as(expert.part(8, 32), own[8:] * scale)
    with pytest.raises(ModelError, match=r"a\.scale does not fit a\.weight"):
        read_back(tmp_path / "b.gguf", given | {"a.scale": (scales[:2], None)})


def test_a_scale_that_is_not_finite_names_the_file(q4, backend):
    start = open_gguf("a", [q4]).tensors["blk.1.ffn_up.weight"].start
    data = q4.read_bytes()
    q4.write_bytes(data[:start] + np.float16("nan").tobytes() + data[start + 2 :])
    with pytest.raises(ModelError, match=rf"{q4} is truncated or damaged.*1\.mlp\.up_proj"):
        LLM(str(q4))


@pytest.mark.parametrize(
    ("model_type", "variant"),
    [
        ("llama", {"attention_bias": True, "tie_word_embeddings": True}),
        ("mixtral", {"num_local_experts": 12}),
        ("qwen2", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}),
        ("qwen3", {}),
        ("qwen3_moe", {"norm_topk_prob": True}),
        ("phi3", {}),
        ("gemma2", GEMMA),
        ("gemma3_text", GEMMA | {"num_hidden_layers": 6, "sliding_window_pattern": 6}),
    ],
)
def test_logits_match_transformers_on_the_original(tmp_path, caplog, model_type, variant):
    original = write_model(tmp_path, model_type, **variant)
    llm = plain(write_gguf(original, tmp_path / "a.gguf"))
    expected = oracle_logits(eager_oracle(original), TOKENS)
    np.testing.assert_allclose(our_logits(llm, TOKENS, 40), expected, atol=3e-4)
    assert "ignored" not in caplog.text


def test_llama_3_scaling_comes_from_its_tensor(tmp_path):
    scaling = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}
    scaling |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    oracle = eager_oracle(write_model(tmp_path, "llama", rope_scaling=scaling))
    divisors = (1e4 ** -(torch.arange(12) / 12) / oracle.model.rotary_emb.inv_freq).numpy()
    path = write_gguf(
        tmp_path,
        tmp_path / "a.gguf",
        amend=lambda writer: writer.add_tensor("rope_freqs.weight", divisors),
    )
    np.testing.assert_allclose(
        our_logits(plain(path), TOKENS, 40), oracle_logits(oracle, TOKENS), atol=3e-4
    )


@pytest.mark.parametrize("name", ["F16", "BF16", "Q8_0", "Q4_0"])
def test_a_whole_model_has_the_values_of_its_file(backend, floats, tmp_path, name):
    kind, oracle = gguf.GGMLQuantizationType[name], eager_oracle(floats)
    for parameter in oracle.parameters():
        if parameter.ndim == 2:
            rounded = gguf.dequantize(gguf.quantize(parameter.detach().numpy(), kind), kind)
            parameter.data = torch.tensor(rounded)
    llm = plain(write_gguf(floats, tmp_path / "a.gguf", name), dtype="float32")
    np.testing.assert_allclose(
        our_logits(llm, TOKENS, 40), oracle_logits(oracle, TOKENS), atol=3e-4
    )


def test_a_mixed_file_keeps_each_matrix_in_its_own_type(backend, tmp_path):
    """Also where matrices share an input, or an expert."""
    kinds = {"attn_q": "TQ2_0", "attn_k": "Q5_1", "attn_v": "F16", "ffn_gate_exps": "MXFP4"}
    kinds |= {"ffn_up_exps": "TQ1_0", "ffn_down_exps": "Q4_1", "token_embd": "Q5_0"}
    sizes = {"hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 1}
    original = write_model(tmp_path, "mixtral", tie_word_embeddings=True, **sizes)
    path = write_gguf(original, tmp_path / "a", lambda name: kinds.get(name.split(".")[-2], "Q8_0"))
    llm = plain(path, dtype="float32")
    twin = plain(requantized(path, tmp_path / "b", "F32"), dtype="float32")
    np.testing.assert_allclose(our_logits(llm, TOKENS, 40), our_logits(twin, TOKENS, 40), atol=3e-4)
    formats = [Precision().format_of(matrix) for matrix in llm._engine.runner.weights.matrices]
    assert set(formats) == {"tq2_0", "q5_1", "float16", "mxfp4", "tq1_0", "q4_1", "q5_0", "q8_0"}
    assert formats.count("q5_0") == 1


def test_the_file_brings_its_tokenizer_and_template(floats, q4):
    llm, original = plain(str(q4)), transformers.AutoTokenizer.from_pretrained(floats)
    messages = [{"role": "user", "content": CYCLE + "naïve 🙂"}]
    expected = original.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert llm.chat(messages, greedy(max_tokens=1), use_tqdm=False)[0].prompt_token_ids == expected
    assert llm.get_tokenizer().decode(expected) == original.decode(expected)
    assert llm._engine.target.source.generation_config == {"eos_token_id": [0]}


def test_one_file_drafts_for_another_of_the_same_folder(floats, q4, caplog):
    target = write_gguf(floats, q4.with_name("tiny-Q8_0.gguf"), "Q8_0")
    prompt, params = random_prompt(20), greedy(logprobs=2)
    completion = answer(drafted(target, str(q4), 3), prompt, params)
    assert essence(completion) == essence(answer(plain(target), prompt, params))
    metrics = completion.spec_decode_metrics
    assert 0 < metrics.num_accepted_draft_tokens < metrics.num_draft_tokens
    assert f"{q4} (Q4_0)" in caplog.text
    assert "no tokenizer" not in caplog.text


def test_only_float_files_are_quantized_at_load(floats, q4):
    plain(write_gguf(floats, q4.with_name("a.gguf"), "F16"), quantization="int4")
    plain(str(q4), quantization="gguf")
    with pytest.raises(OptionError, match="stored as Q4_0, and is not quantized twice"):
        LLM(str(q4), quantization="int8")


def test_a_file_is_found_by_its_folder_or_its_tag(q4, monkeypatch):
    folder = q4.parent
    assert Repository(str(folder)).gguf.paths == [q4]
    others = [
        folder / name for name in ("tiny.Q4_0_4_4.gguf", "tiny-IQ4_0.gguf", "mmproj-Q4_0.gguf")
    ]
    for other in others:
        shutil.copy(q4, other)
    assert Repository(f"{folder}:q4_0").gguf.paths == [q4]
    assert Repository(f"{folder}:IQ4_0").gguf.paths == [others[1]]
    with pytest.raises(ModelError, match=r"several GGUF files.*tiny-Q4_0\.gguf"):
        LLM(str(folder))
    with pytest.raises(ModelError, match=r"no GGUF file for Q5_K_M.*tiny-Q4_0\.gguf"):
        LLM(f"{folder}:Q5_K_M")
    with pytest.raises(ModelError, match=r"has no absent\.gguf"):
        LLM(f"{folder}/absent.gguf")
    monkeypatch.chdir(folder)
    assert Repository(q4.name).gguf.paths[0].samefile(q4)


def test_a_split_file_is_read_whole(floats, q4):
    write_gguf(floats, q4.with_name("split-Q4_0.gguf"), "Q4_0", split_max_tensors=12)
    first, second, _ = sorted(q4.parent.glob("split-*"))
    expected = our_logits(plain(str(q4)), TOKENS, 40)
    np.testing.assert_array_equal(
        our_logits(plain(f"{q4.parent}:split-Q4_0"), TOKENS, 40), expected
    )
    second.unlink()
    with pytest.raises(ModelError, match=f"has no {second.name}"):
        LLM(str(first))


@pytest.mark.parametrize("size", [0, 3, 10, 30, 2000, -100])
def test_a_truncated_file_is_named(q4, size):
    q4.write_bytes(q4.read_bytes()[:size])
    with pytest.raises(ModelError, match=r"Q4_0\.gguf is (truncated|not a GGUF file)"):
        LLM(str(q4))


@pytest.mark.parametrize(
    ("key", "value", "complaint"),
    [
        ("general.architecture", "mamba", "architecture 'mamba'.*llama, .*qwen2"),
        ("llama.attention.clamp_kqv", 8, "sets attention.clamp_kqv"),
        ("llama.feed_forward_length", 64, r"as \[128, 96\].*\[64, 96\]"),
        ("tokenizer.ggml.pre", "novel", "unsupported tokenizer.*--tokenizer"),
        ("tokenizer.ggml.merges", ["no such"], "tokenizer in .* is damaged"),
    ],
)
def test_metadata_that_cannot_be_honoured_is_refused(floats, tmp_path, key, value, complaint):
    def amend(writer):
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    path = write_gguf(floats, tmp_path / "a.gguf", amend=amend)
    with pytest.raises(ModelError, match=complaint):
        LLM(path)
    if key.startswith("tokenizer"):
        plain(path, tokenizer=floats)


@pytest.mark.parametrize(("key", "value"), [("attn_factor", 0.878249), ("attention_factor", 1.5)])
def test_yarn_s_scale_is_that_of_the_original(tmp_path, key, value):
    """llama.cpp's converter writes either key as yarn_attn_factor."""
    scaling = {"rope_type": "yarn", "factor": 4.0, key: value}
    original = write_model(tmp_path, "qwen3", rope_scaling=scaling)
    path = write_gguf(
        original,
        tmp_path / "a.gguf",
        amend=lambda writer: writer.add_rope_scaling_yarn_attn_factor(value),
    )
    expected = oracle_logits(eager_oracle(original), TOKENS)
    for model in (path, original):
        np.testing.assert_allclose(our_logits(plain(model), TOKENS, 40), expected, atol=3e-4)


def test_sampling_defaults_are_those_of_the_original(floats, tmp_path, caplog):
    def amend(writer):
        writer.add_sampling_temp(0.6)
        writer.add_sampling_top_p(0.95)
        writer.add_sampling_top_k(20)
        writer.add_sampling_min_p(0.05)
        writer.add_sampling_penalty_repeat(1.1)
        writer.add_sampling_xtc_probability(0.5)
        writer.add_sampling_mirostat(0)

    defaults = {"temperature": 0.6, "top_p": 0.95, "top_k": 20, "min_p": 0.05}
    llm = plain(write_gguf(floats, tmp_path / "a.gguf", amend=amend))
    params = llm.get_default_sampling_params()
    assert {name: getattr(params, name) for name in defaults} == defaults
    assert params.repetition_penalty == 1.1
    assert "are ignored: general.sampling.xtc_probability." in caplog.text


def test_a_tensor_that_llama_cpp_would_use_is_not_dropped(floats, tmp_path):
    def amend(writer):
        writer.add_tensor("blk.1.attn_sinks.weight", np.ones(4, np.float32))

    with pytest.raises(ModelError, match=r"holds model\.layers\.1\.attn_sinks"):
        LLM(write_gguf(floats, tmp_path / "a.gguf", amend=amend))


@pytest.mark.parametrize("name", ["sha256-0a1b", "sha256:0a1b", "model.bin"])
def test_a_file_of_any_name_is_known_by_its_first_bytes(q4, name, monkeypatch):
    expected = our_logits(plain(str(q4)), TOKENS, 40)
    blob = q4.rename(q4.with_name(name))
    np.testing.assert_array_equal(our_logits(plain(str(blob)), TOKENS, 40), expected)
    monkeypatch.chdir(blob.parent)
    assert Repository(name).gguf.paths[0].samefile(blob)


def test_a_config_beside_the_file_does_not_hide_it(floats, q4):
    (q4.parent / "config.json").write_text('{"model_type": "llama"}')
    plain(str(q4.parent))
    shutil.copytree(floats, q4.parent, dirs_exist_ok=True)
    assert Repository(str(q4.parent)).gguf is None


def test_every_name_that_an_error_offers_picks_its_file(q4):
    folder = q4.parent
    names = ["big-tiny-Q4_0.gguf", "a/m-00001-of-00001.gguf", "b/m-00001-of-00001.gguf"]
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copy(q4, folder / name)
    with pytest.raises(ModelError) as refusal:
        LLM(f"{folder}:Q9")
    example, offered = re.search(r"as in (.*?), .*names: (.*)\.$", str(refusal.value)).groups()
    assert Repository(example).gguf
    assert set(offered.split(", ")) == {q4.name, *names}
    for name in offered.split(", "):
        assert Repository(f"{folder}:{name}").gguf.paths == [folder / name]
    assert Repository(f"{folder}:big-tiny-q4_0.GGUF").gguf.paths == [folder / names[0]]
    with pytest.raises(ModelError, match=r"has no Q4_0\.gguf"):  # a path is no tag
        LLM(f"{folder}/Q4_0.gguf")
