"""A drafter's LM head, which estimates logits from a sketch."""

import numpy as np
import pytest

from forerun.backends import sketch
from forerun.backends.backend import Precision
from forerun.backends.native.backend import NativeBackend
from forerun.backends.ops import Linear, Matrix
from forerun.backends.torch.backend import TorchBackend
from forerun.speculation.drafters.draft_head import DraftHead
from support.models import SMOL
from support.runs import plain

OUTPUTS, INPUTS = 4100, 300  # neither fills its last block or group


@pytest.fixture
def layer(monkeypatch):
    """Like a real head, it has a mean row, a few strong axes and rows of unequal sizes."""
    monkeypatch.setattr(sketch, "LEAST_OUTPUTS", OUTPUTS)
    numbers = np.random.default_rng(0)
    weights = numbers.normal(size=(OUTPUTS, INPUTS)) * numbers.uniform(0.5, 1.5, (OUTPUTS, 1))
    weights += numbers.normal(size=(OUTPUTS, 3)) @ numbers.normal(size=(3, INPUTS)) / 2
    weights = (weights + numbers.normal(size=INPUTS)).astype(np.float32)
    bias = numbers.normal(0, 5, OUTPUTS).astype(np.float32)
    return Linear(Matrix("head", OUTPUTS, INPUTS, "float32", lambda: weights), bias)


def check_head(backend, layer, precision, rows, given=lambda x: x):
    def logits(ops, x):
        return ops.scale(ops.linear(ops.scale(x, 0.5), layer), 3.0)

    x = np.random.default_rng(1).normal(size=(rows, INPUTS)).astype(np.float32)
    true = 3 * (0.5 * x @ layer.matrix.read().T + layer.bias)
    head = DraftHead(backend, backend.load([layer.matrix], precision, id), logits, INPUTS)
    found = backend.to_numpy(head(given(x)))
    assert found.shape == true.shape
    errors = (found - true) / true.std(1, keepdims=True)
    # With signs alone, 36% of a normal rest's variance is lost.
    assert 0.05 < np.sqrt(np.mean(errors**2)) < 0.5
    assert abs(errors.mean()) < 0.02
    assert np.abs(np.take_along_axis(errors, true.argmax(1)[:, None], 1)).max() < 0.04
    return head, x, found


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_the_best_logits_are_true_and_the_others_near(isa, layer, quantization):
    head, x, found = check_head(NativeBackend(2), layer, Precision(None, quantization), 5)
    assert np.array_equal(head(x[3:4]), found[3:4])


def test_the_triton_kernel_does_the_same(kernels, layer, monkeypatch):
    import torch

    monkeypatch.setattr("forerun.backends.torch.kernels.sketch.LEAST_HEAD_BYTES", 0)
    monkeypatch.setattr("forerun.backends.torch.kernels.sketch._WORDS", 128)
    backend = TorchBackend()
    check_head(backend, layer, Precision(), 2, lambda x: torch.tensor(x, device=backend.device))


@pytest.mark.parametrize("value", [0.0, np.nan, np.inf])
def test_a_broken_row_leaves_the_others_alone(layer, value):
    head, x, found = check_head(NativeBackend(1), layer, Precision(), 2)
    x[0] = value
    assert np.array_equal(head(x)[1], found[1])


TEXTS = {
    "German": "Der alte Leuchtturm steht seit über hundert Jahren auf der kleinen Insel. Jeden "
    "Abend steigt der Wärter die Treppe hinauf, putzt die Gläser und schaut nach den Schiffen, "
    "die aus dem Norden kommen. Im Winter ist es dort sehr kalt, und niemand besucht ihn.",
    "Chinese": "今天早上下了一场大雨。我们没有去公园而是留在家里看书。下午天气变好了。"
    "妈妈带我们去市场买了很多新鲜的水果和蔬菜。晚上大家一起做饭。",
    "code": "def merge(left, right):\n    result = []\n    while left and right:\n"
    "        smaller = left if left[0] <= right[0] else right\n"
    "        result.append(smaller.pop(0))\n    return result + left + right\n\n\n"
    "class ConfigError(ValueError):\n    def __init__(self, path, message):\n"
    '        super().__init__(f"{path}: {message}")\n',
}


def test_a_real_head_keeps_its_best_token_in_any_language():
    engine = plain(SMOL, quantization="int8", max_model_len=256)._engine
    runner, model = engine.runner, engine.runner.model
    head = DraftHead(runner.backend, runner.weights, model.logits, model.hidden_size)
    for language, text in TEXTS.items():
        tokens = engine.tokenizer.encode(text)
        hidden = runner.forward([engine.scratch(len(tokens)).extend(tokens)]).hidden
        found, true = head(hidden), runner.logits(hidden)
        assert np.mean(found == true) < 0.1
        # By the model's own odds, these shares of its guesses are right.
        odds = np.exp(true - true.max(1, keepdims=True))
        odds /= odds.sum(1, keepdims=True)
        kept = np.take_along_axis(odds, found.argmax(1)[:, None], 1).mean()
        assert kept > 0.97 * odds.max(1).mean(), language
