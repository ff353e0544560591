"""Qwen4's sparse attention, in which an indexer chooses the groups of tokens that a row sees."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from forerun.backends.ops import Convolution, Indexer, Linear, Norm, Ops, Rotary, Tensor
from forerun.checkpoints.weight_reader import WeightReader
from forerun.errors import ModelError
from forerun.models.blocks import LARGEST_HEAD, MOST_HEADS, SelfAttention, runs_by_group
from forerun.models.model import ModelConfig

_LARGEST_GROUP = 64


class IndexedAttention(SelfAttention):
    """A group's index key is the mean of its tokens' keys, normed, and rotated to its first token's
    position. Every row forms the key of the group that would end with it."""

    def __init__(
        self,
        config: ModelConfig,
        weights: WeightReader,
        name: str,
        layer: int,
        rotary: Rotary,
        read_norm: Callable[[str, int], Norm],
    ) -> None:
        super().__init__(
            config, weights, name, layer, rotary, head_norm=read_norm, gate="in_queries"
        )
        config.allow_only("indexer_kv_heads", 1)
        rotated = 2 * len(rotary.frequencies)
        size = config.size("indexer_head_dim", 256, low=rotated, high=LARGEST_HEAD)
        group = config.size("indexer_compress_ratio", 4, high=_LARGEST_GROUP)
        groups, rest = divmod(config.size("indexer_budget", 2048), group)
        if rest:
            raise ModelError(f"The indexer_budget of {config.name} must be a multiple of {group}.")
        self.indexer = Indexer(config.size("num_hidden_layers") + layer, size, group, groups)
        self.inputs += _read_index_inputs(config, weights, f"{name}.indexer", size)
        self.index_rotary = replace(rotary, head_dim=size)
        self.query_norm = read_norm(f"{name}.indexer.q_layernorm", size)
        self.mean = Convolution(layer, np.full((group, size), 1 / group, np.float32))
        key_norm = read_norm(f"{name}.indexer.k_layernorm", size)
        self.key_norm = TurningNorm(key_norm, rotary, positions=1 - group)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        queries, keys, values, gates, index_queries, index_keys = ops.linears(x, *self.inputs)
        queries, keys = map(ops.norm, (queries, keys), self.head_norms or ())
        queries, keys = self.with_positions(ops, queries, keys)
        index_queries = ops.rotate(ops.norm(index_queries, self.query_norm), self.index_rotary)
        index_keys = self.key_norm(ops, ops.convolve(index_keys, self.mean))
        index_keys = ops.rotate(index_keys, self.index_rotary)
        x = ops.attend_sparsely(
            queries, keys, values, index_queries, index_keys, self.attention, self.indexer
        )
        return ops.linear(ops.gate(gates, x, "sigmoid"), self.output)


class TurningNorm:
    """A head's norm, and then a rotation by a fixed number of positions. The cosines and the sines
    each go into the gains of one copy of the norm."""

    def __init__(self, norm: Norm, rotary: Rotary, positions: int) -> None:
        angles, half = positions * rotary.frequencies, len(rotary.frequencies)
        rest = np.ones(len(norm.gain) - 2 * half, np.float32)
        cosines = np.concatenate([np.cos(angles), np.cos(angles), rest])
        sines = np.concatenate([np.sin(angles), -np.sin(angles), 0 * rest])
        self.kept = replace(norm, gain=norm.gain * cosines)
        self.swapped = replace(norm, gain=norm.gain * sines)
        self.partners = np.arange(len(norm.gain), dtype=np.int32)
        self.partners[: 2 * half] = np.roll(self.partners[: 2 * half], half)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.add(ops.norm(x, self.kept), ops.select(ops.norm(x, self.swapped), self.partners))


def _read_index_inputs(
    config: ModelConfig, weights: WeightReader, name: str, size: int
) -> list[Linear]:
    """The projections to the index queries and key. They are kept as precise as routers."""
    hidden = config.size("hidden_size")
    widths = {"q": config.size("indexer_n_heads", 4, high=MOST_HEADS) * size, "k": size}
    if weights.has_matrix(f"{name}.q_proj"):  # GGUF's converter parts them
        return [Linear(weights.table(f"{name}.{p}_proj", widths[p], hidden)) for p in widths]
    whole = Linear(weights.table(f"{name}.index_qk_proj", sum(widths.values()), hidden))
    return weights.split(whole, runs_by_group(1, **widths))
