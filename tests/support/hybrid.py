"""A made-up architecture that keeps every kind of thing in the cache at once."""

from pathlib import Path

import numpy as np
import torch

from forerun.backends.cache_spec import RecurrentState
from forerun.backends.ops import Attention, Convolution, Recurrence
from forerun.models.architectures.llama import Llama
from support.architectures import edit_json, edit_tensors
from support.models import write_llama

MODEL_TYPE = "every_kind"


class EveryKind(Llama):
    """The weights of `write_llama`, in layers of Gated DeltaNet, of windowed attention with smaller
    heads, of Mamba-2 and of plain attention. The states fade slowly, so that a wrong one shows."""

    def read_attention(self, name, layer):
        plain = super().read_attention(name, layer)
        taps = np.random.default_rng(layer).normal(0, 0.5, (4, 240)).astype(np.float32)
        convolution = Convolution(layer, taps, activation="silu")
        state = RecurrentState(layer, 6, 2, 24, 24, delta_rule=layer == 0)
        rates = -np.geomspace(0.002, 0.5, 6, dtype=np.float32)
        recurrence = Recurrence(state, rates, np.full(6, -1, np.float32))
        attention = Attention(layer, 12**-0.5, window=21, heads=(4, 12))

        def recurrent(ops, x):
            mixed = ops.convolve(ops.concatenate(*ops.linears(x, *plain.inputs)), convolution)
            steps, betas, _ = ops.split(x, 6, 6, self.hidden_size - 12)
            betas = betas if state.delta_rule else None
            y = ops.recur(*ops.split(mixed, 48, 48, 144), steps, betas, recurrence)
            return ops.linear(ops.activate(y, "tanh"), plain.output)

        def windowed(ops, x):
            return ops.linear(ops.attend(*ops.linears(x, *plain.inputs), attention), plain.output)

        return [recurrent, windowed, recurrent, plain][layer]


def write_hybrid(folder: Path, noise=0.0) -> str:
    """It loads while the fixture `hybrid` is in use."""
    write_llama(folder, num_hidden_layers=4)
    edit_json(folder / "config.json", model_type=MODEL_TYPE)
    edit_tensors(folder, lambda all: {k: v + noise * torch.randn_like(v) for k, v in all.items()})
    return str(folder)
