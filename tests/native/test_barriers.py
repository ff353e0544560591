"""How often the threads wait for each other in a layer, in each family's published sizes."""

from functools import cache

import pytest

from forerun import _native
from forerun.backends.backend import Precision, Span, StateSlots
from forerun.backends.cache_spec import CacheSize
from forerun.backends.native.backend import NativeBackend
from forerun.backends.native.machine import allocate
from forerun.backends.native.program import Recorder
from forerun.backends.native.weights import PackedWeights
from forerun.backends.ops import Matrix
from forerun.checkpoints.repository import Repository
from forerun.models.cache_needs import cache_spec_of
from forerun.models.source import ModelSource
from support.runs import shared_path

CONTEXT = 600  # so that attention has several segments to share out
LAYERS = 4  # enough for the kind of layer that has the most
MOST_BARRIERS = {
    "opt-125m": 5,
    "qwen2.5_0.5b": 5,
    "SmolLM3-3B-Base": 5,
    "Mistral-7B-Instruct-v0.2": 5,
    "Ministral-3-3B-ERNIE-Image-encoder": 5,
    "granite-3.3-8b-instruct": 5,
    "gemma-3-4b-it": 5,
    "gemma-4-12B": 5,
    "LFM2.5-1.2B-Thinking-finetune": 5,
    "LFM3-1.7B": 5,
    "gemma-4-E2B-it": 6,
    "Qwen3.5-0.8B": 5,
    # With experts.
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": 4,
    "Qwen3-Coder-30B-A3B-Instruct": 5,
    "gpt-oss-20b": 5,
    "LFM2-8B-A1B": 5,
    "gemma-4-26B-A4B": 7,
    "Qwen3.5-35B-A3B": 7,
    # These have more products that each need the one before.
    "GLM-4.7-Flash": 10,
    "Qwen3.8-Flash-Next": 13,  # in its one layer with n-grams, and else 11
}


@cache
def zeros(outputs, inputs):
    layout = _native.Layout(_native.Format.int4, outputs, inputs)
    return _native.Matrix(layout, allocate(layout.bytes))


class ZeroWeights(dict):
    def __missing__(self, matrix):
        return zeros(matrix.outputs, matrix.inputs)


def zero_ngrams(ops, table):
    return ops.embed(Matrix("zeros", 1, table.width, "float32", None))


def barriers_by_layer(name, spans):
    folder = Repository(str(shared_path(f"data/configs/{name}")))
    model = ModelSource(folder).outline
    model.layers = model.layers[:LAYERS]
    backend, spec = NativeBackend(4), cache_spec_of(model)
    blocks = CONTEXT // 16 + 2
    kv = backend.new_cache(spec, 16, Precision(), CacheSize((blocks,) * len(spec.pages), 1))
    spans = [span._replace(block_tables=[range(blocks)] * len(spec.tables)) for span in spans]

    def count(layers):
        def forward(ops):
            x = model.embed(ops)
            for layer in layers:
                x = layer(ops, x)
            return [ops.scale(x, 1.0)]

        program = backend.compile(forward, PackedWeights(ZeroWeights(), False), kv)
        program(spans)
        return program.last_pass.barriers

    before = count([])
    return [count([layer]) - before for layer in model.layers]


@pytest.mark.parametrize("name", MOST_BARRIERS)
def test_a_tree_of_eight_rows_needs_few_barriers(name, monkeypatch):
    # An outline has no table of n-grams to read.
    monkeypatch.setattr(Recorder, "embed_ngrams", zero_ngrams)
    parents = [CONTEXT + row // 2 for row in range(7)]
    tree = Span([0] * 8, CONTEXT, [], parents, states=StateSlots(saves=[(1, 0)]))
    assert max(barriers_by_layer(name, [tree])) == MOST_BARRIERS[name]
