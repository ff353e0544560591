"""A made-up architecture that keeps every kind of thing in the cache at once."""

from pathlib import Path

import numpy as np
import torch

from forerun.backends.cache_spec import RecurrentState
from forerun.backends.ops import Attention, Convolution, Recurrence
from forerun.models.architectures import llama
from support.architectures import edit_json, edit_tensors
from support.models import write_llama


class EveryKind(llama.Llama):
    """The weights of `write_llama`, in layers of Gated DeltaNet, of windowed attention with smaller
    heads, of Mamba-2 and of plain attention. The states fade slowly, so that a wrong one shows."""

    def read_attention(self, name, layer):
        plain = super().read_attention(name, layer)
        query_width, key_width, _ = plain.widths
        size = self.kv_shape.head_dim
        heads, key_heads = query_width // size, key_width // size
        taps = np.random.default_rng(layer).normal(0, 0.5, (4, sum(plain.widths)))
        convolution = Convolution(layer, taps.astype(np.float32), activation="silu")
        state = RecurrentState(layer, heads, key_heads, size, size, delta_rule=layer == 0)
        rates = -np.geomspace(0.002, 0.5, heads, dtype=np.float32)
        recurrence = Recurrence(state, rates, np.full(heads, -1, np.float32))
        attention = Attention(layer, 0.3, window=21, heads=(2 * key_heads, size // 2))

        def recurrent(ops, x):
            mixed = ops.convolve(ops.concatenate(*ops.linears(x, *plain.inputs)), convolution)
            inputs = ops.split(mixed, key_width, key_width, query_width)
            steps, betas, _ = ops.split(x, heads, heads, self.hidden_size - 2 * heads)
            y = ops.recur(*inputs, steps, betas if state.delta_rule else None, recurrence)
            return ops.linear(ops.activate(y, "tanh"), plain.output)

        def windowed(ops, x):
            return ops.linear(ops.attend(*ops.linears(x, *plain.inputs), attention), plain.output)

        return [recurrent, windowed, recurrent, plain][layer]


def register_hybrid(monkeypatch):
    monkeypatch.setitem(llama.MODEL_TYPES, "every_kind", EveryKind)


def as_hybrid(folder) -> str:
    """Has a Llama's weights run as `EveryKind`, where that is registered."""
    edit_json(Path(folder) / "config.json", model_type="every_kind")
    return str(folder)


def add_noise(folder, size):
    edit_tensors(folder, lambda all: {k: v + size * torch.randn_like(v) for k, v in all.items()})


def write_hybrid(folder: Path, noise=0.0) -> str:
    write_llama(folder, num_hidden_layers=4)
    add_noise(folder, noise)
    return as_hybrid(folder)
