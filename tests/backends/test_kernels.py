"""The Triton kernels against the plain path: on a GPU, or else in Triton's interpreter."""

import dataclasses
import random

import numpy as np
import pytest
import torch

from forerun.backends.backend import Precision, Span
from forerun.backends.cache_spec import CacheSize, CacheSpec, KvShape
from forerun.backends.ops import Attention, Linear, Matrix, Rotary
from forerun.backends.quantized_weight import CodeSpec, QuantizedWeight
from forerun.backends.torch.backend import TorchBackend
from forerun.backends.torch.program import PlainProgram
from support.architectures import eager_oracle, write_model
from support.backends import HAS_GPU, needs_gpu
from support.logits import our_logits
from support.models import oracle_logits
from support.runs import answer, assert_all_accepted, drafted, essence, greedy, plain, random_prompt

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("kernels")]

HALF_TYPES = ["float16", "bfloat16"] if HAS_GPU else ["bfloat16"]
TOKENS = random_prompt(70 if HAS_GPU else 6)["prompt_token_ids"]


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def error_of(result, expected):
    return float((result.cpu() - expected.cpu()).norm() / expected.norm())


def floats(outputs, inputs):
    return Matrix("floats", outputs, inputs, "float32", lambda: noise(outputs, inputs))


def coded(outputs, inputs, bits, group):
    random, groups = np.random.default_rng(0), -(-inputs // group)
    codes = QuantizedWeight(
        random.integers(0, 2**bits, (outputs, inputs), np.uint8),
        noise(outputs, groups, seed=1) / 2**bits,
        noise(outputs, groups, seed=2),
        random.permutation(inputs).astype(np.int32),
    )
    quant_spec = CodeSpec(
        bits, group, lambda: codes, wide_scales=True, has_offsets=True, permuted=True
    )
    return Matrix(
        "codes", outputs, inputs, "float32", quant_spec.read_floats, quant_spec=quant_spec
    )


def product(matrix, precision):
    backend, layer = TorchBackend(), Linear(matrix, noise(matrix.outputs))
    # A table of floats beside the codes decides the type that they are multiplied in.
    table = dataclasses.replace(floats(1, 1), name="table")
    weights = backend.load([matrix], precision, lambda _: None)
    weights.matrices |= backend.load([table], Precision(precision.float_type), id).matrices
    program = backend.compile(lambda ops, x: [ops.linear(x, layer)], weights, None, [matrix.inputs])
    held = weights.matrices[matrix].look_up(torch.arange(matrix.outputs)).cpu().double()
    return lambda x: program((), x)[0], held, torch.tensor(layer.bias)


@pytest.mark.parametrize("float_type", ["float32", *HALF_TYPES])
@pytest.mark.parametrize(
    ("matrix", "quantization"),
    [
        (floats(70, 512), None),
        (floats(33, 75), None),
        (floats(70, 512), "int8"),
        (floats(33, 75), "int4"),
        (coded(40, 300, 4, 16), None),
        (coded(40, 512, 4, 128), None),
        (coded(40, 300, 8, 96), None),
    ],
    ids=["whole", "ragged", "int8", "int4", "4-bit by 16", "4-bit by 128", "8-bit by 96"],
)
def test_products(matrix, quantization, float_type):
    exact = float_type == "float32"
    multiply, held, bias = product(matrix, Precision(float_type, quantization, exact))
    if matrix.quant_spec:
        np.testing.assert_allclose(held, matrix.read(), atol=1e-5)
    for rows in (1, 19, 140) if HAS_GPU else (1,):
        x = torch.tensor(noise(rows, matrix.inputs, seed=rows))
        assert error_of(multiply(x), x.double() @ held.T + bias) < (1e-6 if exact else 5e-3)


@needs_gpu
@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
@pytest.mark.parametrize("float_type", HALF_TYPES)
@pytest.mark.parametrize("outputs", [4096, 12288])
def test_no_tile_shape_changes_a_product(outputs, float_type, quantization):
    multiply, _, _ = product(floats(outputs, 2048), Precision(float_type, quantization))
    x = torch.tensor(noise(600, 2048))
    whole = multiply(x)
    for rows in (1, 5, 16, 17, 33, 64, 100, 200):
        assert torch.equal(multiply(x[-rows:]), whole[-rows:]), rows


class Attender:
    """One layer of attention, by the kernels and by the plain path, each with its own cache."""

    def __init__(self, heads, kv_heads, dim, block_size, exact=False, **options):
        backend, precision = TorchBackend(), Precision("float16", exact=exact)
        self.widths = [heads * dim, kv_heads * dim, kv_heads * dim]
        self.blocks = random.Random(0).sample(range(4096 // block_size), 4096 // block_size)
        attention = Attention(0, dim**-0.5, **options)

        def function(ops, *inputs):
            return [ops.attend(*inputs, attention)]

        weights = backend.load([floats(1, 1)], precision, id)  # decides the type of the results
        spec = CacheSpec.uniform(KvShape(1, kv_heads, dim))
        shape = spec, block_size, precision, CacheSize((len(self.blocks),))
        self.caches = backend.new_cache(*shape), backend.new_cache(*shape)
        for cache in self.caches:
            cache.pools[0].fill_(np.nan)
        self.ours = backend.compile(function, weights, self.caches[0], self.widths)
        self.plain = PlainProgram(function, weights, self.caches[1])

    def inputs(self, rows, seed):
        return [noise(rows, width, seed=seed + part) for part, width in enumerate(self.widths)]


@pytest.mark.parametrize(
    "options",
    [
        {"heads": 2, "kv_heads": 2, "dim": 64, "block_size": 16, "exact": True},
        {"heads": 3, "kv_heads": 1, "dim": 24, "block_size": 5, "softcap": 2.0, "window": 50},
        {"heads": 2, "kv_heads": 1, "dim": 256, "block_size": 1, "first_position": 1},
        {"heads": 1, "kv_heads": 1, "dim": 576, "block_size": 16, "window": 70, "sinks": noise(1)},
        {"heads": 1, "kv_heads": 1, "dim": 8, "block_size": 16, "window": 7},
    ],
    ids=lambda options: f"dim {options['dim']}",
)
def test_attention_over_prompts_and_trees(options):
    layer, first = Attender(**options), options.get("first_position", 0)
    short, long = [layer.blocks], [layer.blocks[len(layer.blocks) // 2 :]]
    layer.plain([Span([0] * 1200, first, long)], *layer.inputs(1200, seed=9))
    layer.caches[0].pools[0].copy_(layer.caches[1].pools[0])
    end = 1200 + first
    branches = [end, end, end + 1, end + 2, end + 2, end + 4]
    prompt = 70 if HAS_GPU or options["dim"] == 8 else 5  # more than a tile, where time allows
    passes = [
        [Span([0] * prompt, first, short), Span([0] * 4, end, long, branches[:3])],
        [Span([0] * 3, end + 4, long, branches, skipped=64), Span([0], prompt + first, short)],
    ]
    for seed, spans in enumerate(passes):
        inputs = layer.inputs(sum(len(span.tokens) for span in spans), seed)
        [ours], [expected] = layer.ours(spans, *inputs), layer.plain(spans, *inputs)
        worst = max(map(error_of, ours, expected))
        assert worst < (1e-5 if options.get("exact") else 2e-3)


@pytest.mark.parametrize(
    ("causal", "window", "from_start"), [(False, 0, False), (False, 40, True), (True, 3, True)]
)
def test_rows_that_see_their_whole_span(causal, window, from_start):
    layer = Attender(1, 1, 8, 16, True, causal=causal, window=window, window_from_start=from_start)
    table, other = [layer.blocks], [layer.blocks[100:]]
    queries, keys, values = (torch.tensor(part) for part in layer.inputs(105, seed=0))
    layer.plain([Span([0] * 100, 0, table)], queries[:100], keys[:100], values[:100])
    layer.caches[0].pools[0].copy_(layer.caches[1].pools[0])
    spans, rows = [Span([0] * 2, 0, other), Span([0] * 5, 100, table)], [0, 1, *range(100, 105)]

    row, key = torch.arange(100, 105)[:, None], torch.arange(105)
    visible = (key <= (row if causal else 104)) & (key > (100 - window if window else -1))
    expected = (queries[100:] @ keys.T * 8**-0.5).where(visible, -np.inf).softmax(-1) @ values
    for program in (layer.ours, layer.plain):
        [result] = program(spans, queries[rows], keys[rows], values[rows])
        assert error_of(result[2:], expected) < 1e-5


@needs_gpu
@pytest.mark.parametrize("shape", [(32, 32, 128), (28, 4, 128), (9, 3, 64)], ids=str)
@pytest.mark.parametrize("window", [0, 700])
def test_a_token_attends_alike_in_a_prompt_in_a_tree_and_alone(shape, window):
    layer = Attender(*shape, block_size=16, window=window)
    inputs, table = layer.inputs(1300, seed=0), layer.blocks

    def attend(rows, start, parents=()):
        span = Span([0] * len(rows), start, [table], parents)
        return layer.ours([span], *(part[rows] for part in inputs))[0]

    prompt = attend(list(range(1300)), 0)
    long_branch = attend([1200, 500, *range(1201, 1260)], 1200, [1200, 1200, *range(1202, 1260)])
    assert torch.equal(long_branch[2:], prompt[1201:1260])
    attend(list(range(1300)), 0)
    for root in (1290, 1085, 1053, 93, 30, 0):  # from the end, since a tree overwrites later keys
        assert torch.equal(attend([root], root), prompt[[root]])
        rows = [root, 500, root + 1, 501, root + 2, root + 3]
        tree = attend(rows, root, [root, root, root + 1, root + 2, root + 4])
        assert torch.equal(tree[[0, 2, 4, 5]], prompt[root : root + 4])


def test_skipped_tokens_count_in_rotation():
    backend, rotary = TorchBackend(), Rotary(8, noise(4))
    weights, x = backend.load([], Precision(exact=True), id), noise(2, 16)
    program = backend.compile(lambda ops, x: [ops.rotate(x, rotary)], weights, None, [16])
    [near], [far] = (program([Span([0, 0], start, [])], x) for start in (3, 35))
    [skipping] = program([Span([0, 0], 3, [], skipped=32)], x)
    assert torch.equal(skipping, far) and not torch.equal(skipping, near)


def test_a_branch_that_reaches_into_the_far_keys():
    layer = Attender(1, 1, 8, 16, exact=True)
    parents = [4, 4, *range(6, 41), 40, 5]
    spans, inputs = [Span([0] * 44, 0, [layer.blocks], parents)], layer.inputs(44, 0)
    [ours], [expected] = layer.ours(spans, *inputs), layer.plain(spans, *inputs)
    assert max(map(error_of, ours, expected)) < 1e-5


@pytest.mark.parametrize(
    ("model_type", "variant"),
    [("gemma2", {}), ("gpt2", {"activation_function": "gelu"}), ("qwen3_moe", {}), ("opt", {})],
)
def test_a_whole_model_matches_transformers(tmp_path, model_type, variant):
    model = write_model(tmp_path, model_type, num_hidden_layers=1, hidden_size=32, **variant)
    ours = our_logits(plain(model, backend="torch"), TOKENS, prefill=len(TOKENS) - 1)
    np.testing.assert_allclose(ours, oracle_logits(eager_oracle(model), TOKENS), atol=3e-4)


@pytest.mark.parametrize(
    "span",
    [Span([300], 0, [[0]]), Span([1], 16, [[0]]), Span([1], 0, [[99]]), Span([1], 16, [[-1, 0]])],
)
def test_a_bad_span_never_reaches_the_device(tmp_path, span):
    model = write_model(tmp_path, "llama", num_hidden_layers=1, num_attention_heads=2)
    runner = plain(model, backend="torch", num_gpu_blocks_override=4)._engine.runner
    with pytest.raises(ValueError, match=r"outside|too short"):
        runner.forward([span])


def test_a_wrong_kernel_is_caught_and_the_plain_path_stands_in(tiny, monkeypatch, caplog):
    from forerun.backends.torch.kernels.ops import KernelOps

    monkeypatch.setattr(KernelOps, "rotate", lambda self, x, rotary: x)
    llm = drafted(tiny, tiny, 3, backend="torch")
    completion = answer(llm, random_prompt(9), greedy())
    assert completion.token_ids == answer(plain(tiny), random_prompt(9), greedy()).token_ids
    assert_all_accepted(completion)
    assert caplog.text.count("failed their check (CheckError: rotate is off by") == 1
    assert "Triton" not in llm._engine.runner.backend.description
    caplog.clear()


def test_a_result_that_moves_with_the_row_count_is_reported(monkeypatch, caplog):
    from forerun.backends.torch.kernels.ops import KernelOps

    monkeypatch.setattr(KernelOps, "scale", lambda self, x, factor: x * (factor + 1e-6 * len(x)))
    backend = TorchBackend()
    weights = backend.load([], Precision(exact=True), id)
    for _ in range(2):
        backend.compile(lambda ops, x: [ops.scale(x, 2.0)], weights, None, [8])
    assert caplog.text.count("drafts and batches may change the tokens") == 1
    assert "Triton" in backend.description
    caplog.clear()


def test_tiles_that_round_differently_give_way_to_one_shape(monkeypatch, caplog):
    from forerun.backends.torch.kernels import matmul

    def multiply(x, weight, bias, tile_rows):
        return weight.multiply(x[:1]).expand(len(x), -1) * (1 + 1e-6 * (tile_rows or len(x)))

    monkeypatch.setattr(matmul, "multiply", multiply)
    monkeypatch.setattr("forerun.backends.torch.kernels.checks.check_kernels", id)
    backend, layer = TorchBackend(enforce_eager=True), Linear(floats(8, 8))
    weights, x = backend.load([layer.matrix], Precision(exact=True), id), noise(3, 8)
    for _ in range(2):
        program = backend.compile(lambda ops, x: [ops.linear(x, layer)], weights, None, [8])
        assert torch.equal(program((), x)[0][:1], program((), x[:1])[0])
    assert caplog.text.count("now use one shape") == 1 and "may change" not in caplog.text
    caplog.clear()


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_a_card_before_ampere_runs_plainly_in_float16(monkeypatch, caplog, quantization):
    monkeypatch.setattr("forerun.backends.torch.backend._capability", lambda device: (7, 5))
    backend, layer = TorchBackend(), Linear(floats(8, 32))
    assert "Triton" not in backend.description and backend.drafter_quantization == "none"
    assert "below 8.0" in caplog.text and "Plain PyTorch runs in float16" in caplog.text
    weights = backend.load([layer.matrix], Precision("bfloat16", quantization), id)
    [result] = backend.compile(lambda ops, x: [ops.linear(x, layer)], weights)((), noise(2, 32))
    assert torch.equal(result, result.half().float())
    assert not torch.equal(result, result.bfloat16().float())
    assert error_of(result, torch.tensor(noise(2, 32) @ noise(8, 32).T)) < 0.02


@needs_gpu
@pytest.mark.parametrize("fault", ["wrong", "raises", "enforce_eager"])
def test_without_graphs_the_answer_is_the_same(tiny, monkeypatch, caplog, fault):
    prompt, params = random_prompt(50), greedy(logprobs=2)
    with_graphs = plain(tiny, backend="torch")
    assert "CUDA graphs" in with_graphs._engine.runner.backend.description
    expected = essence(answer(with_graphs, prompt, params))

    if fault != "enforce_eager":
        replay = (lambda _: None) if fault == "wrong" else (lambda _: 1 / 0)
        monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", replay)
    llm = plain(tiny, backend="torch", enforce_eager=fault == "enforce_eager")
    assert essence(answer(llm, prompt, params)) == expected
    assert llm._engine.runner.backend.description.endswith("Triton)")
    assert ("CUDA graphs failed" in caplog.text) == (fault != "enforce_eager")
    caplog.clear()


@needs_gpu
def test_the_kv_budget_follows_the_share_of_memory(tmp_path):
    model = write_model(tmp_path, "llama", head_dim=256, num_hidden_layers=2)
    total = torch.cuda.get_device_properties().total_memory
    least = max(1.0, 0.011 * total / 1e9)  # a share below 0.01 is refused
    for gigabytes in (least, least + 1):
        share = gigabytes * 1e9 / total
        llm = drafted(
            model, model, 2, backend="torch", block_size=1024, gpu_memory_utilization=share
        )
        kv_bytes = 2 * llm._engine.runner.cache.pools[0].nbytes
        assert (gigabytes - 0.5) * 1e9 < kv_bytes < (gigabytes - 0.3) * 1e9
