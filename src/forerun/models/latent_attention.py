"""Multi-head latent attention, which keeps one short vector for each token."""

import numpy as np
from numpy.typing import NDArray

from forerun.backends.ops import Attention, Linear, Norm, Ops, Rotary, Tensor
from forerun.checkpoints.weight_reader import WeightReader
from forerun.models.blocks import LARGEST_HEAD, MOST_HEADS, runs_by_group
from forerun.models.model import ModelConfig
from forerun.models.rotary import yarn_score_scale

_EPSILON = 1e-6  # of the two inner norms; transformers does not give them the config's


class LatentAttention:
    """Every head's keys and values are products of one latent, and the keys also share a part that
    rotates. Those products are never formed: each query is moved into the latent's space, all heads
    attend to one key, [rotated part, latent], and each head's mean of latents becomes its values.

    Prefill goes the same way, although forming them would be less work there, so that a token's
    bits do not depend on the pass that computes it.
    """

    def __init__(
        self, config: ModelConfig, weights: WeightReader, name: str, layer: int, rotary: Rotary
    ) -> None:
        hidden = config.size("hidden_size")
        heads = config.size("num_attention_heads", high=MOST_HEADS)
        rotated, plain = rotary.head_dim, config.size("qk_nope_head_dim")
        latent = config.size("kv_lora_rank", high=LARGEST_HEAD - rotated)
        value_dim, bias = config.size("v_head_dim"), config.flag("attention_bias", False)
        # `Rotary` pairs a head's two halves, and these models mostly pair neighbours.
        order = np.arange(rotated)
        if config.flag("rope_interleave", True):
            order = order.reshape(-1, 2).T.ravel()

        # Every head's keys and values pass through these few rows.
        weights.mark_sensitive(f"{name}.kv_a_proj_with_mqa")
        whole = weights.linear(f"{name}.kv_a_proj_with_mqa", latent + rotated, hidden, bias)
        self.inputs = weights.split(whole, {"latent": np.arange(latent), "rotated": latent + order})
        self.latent_norm = weights.rms_norm(f"{name}.kv_a_layernorm", latent, _EPSILON)

        rank = config.size("q_lora_rank", 0, low=0)
        self.query_norm: Norm | None = None
        if rank:
            self.inputs.append(weights.linear(f"{name}.q_a_proj", rank, hidden, bias))
            self.query_norm = weights.rms_norm(f"{name}.q_a_layernorm", rank, _EPSILON)
        query_name = f"{name}.q_b_proj" if rank else f"{name}.q_proj"
        whole = weights.linear(query_name, heads * (plain + rotated), rank or hidden)
        rows = runs_by_group(heads, plain=plain, rotated=rotated)
        rows["rotated"] = rows["rotated"].reshape(heads, -1)[:, order].ravel()
        self.queries = weights.split(whole, rows)
        self.inputs += [] if rank else self.queries

        if not weights.has_matrix(f"{name}.k_b_proj.0"):  # GGUF's converter has parted it
            _part_by_head(weights, name, heads, plain, value_dim, latent)
        self.to_latent = _read_by_head(weights, f"{name}.k_b_proj", heads, latent, plain)
        self.to_values = _read_by_head(weights, f"{name}.v_b_proj", heads, value_dim, latent)
        self.output = weights.linear(f"{name}.o_proj", hidden, heads * value_dim, bias)
        self.rotary = rotary
        self.by_head = _columns_by_head(heads, rotated, latent)
        self.latents = runs_by_group(heads, r=rotated, latent=latent)["latent"].astype(np.int32)
        scale = (plain + rotated) ** -0.5 * yarn_score_scale(config)
        self.attention = Attention(layer, scale, heads=(1, rotated + latent))

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        latent, shared_key, *queries = ops.linears(x, *self.inputs)
        if self.query_norm:
            queries = ops.linears(ops.norm(queries[0], self.query_norm), *self.queries)
        plain, rotated = queries
        parts = ops.rotate(rotated, self.rotary), ops.head_linears(plain, self.to_latent)
        x = ops.select(ops.concatenate(*parts), self.by_head)
        key = ops.rotate(shared_key, self.rotary), ops.norm(latent, self.latent_norm)
        x = ops.select(ops.attend(x, ops.concatenate(*key), None, self.attention), self.latents)
        return ops.linear(ops.head_linears(x, self.to_values), self.output)


def _part_by_head(
    weights: WeightReader, name: str, heads: int, key_dim: int, value_dim: int, latent: int
) -> None:
    """Provides kv_b_proj as two matrices for each head, the one for the keys transposed."""
    run = key_dim + value_dim
    whole = weights.unlisted(f"{name}.kv_b_proj", heads * run, latent)
    for head, start in enumerate(range(0, heads * run, run)):
        keys, values = slice(start, start + key_dim), slice(start + key_dim, start + run)
        weights.provide(f"{name}.k_b_proj.{head}.weight", whole.rows(keys).transposed())
        weights.provide(f"{name}.v_b_proj.{head}.weight", whole.rows(values))


def _read_by_head(
    weights: WeightReader, name: str, heads: int, outputs: int, inputs: int
) -> list[Linear]:
    names = [f"{name}.{head}" for head in range(heads)]
    weights.mark_sensitive(*names)
    return [weights.linear(own, outputs, inputs) for own in names]


def _columns_by_head(heads: int, first: int, second: int) -> NDArray[np.int32]:
    """From all heads' first parts and then all their second parts, to whole heads."""
    columns = np.arange(heads * (first + second), dtype=np.int32)
    parts = np.split(columns, [heads * first])
    return np.hstack([part.reshape(heads, -1) for part in parts]).ravel()
