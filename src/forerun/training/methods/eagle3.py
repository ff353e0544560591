"""EAGLE-3 heads in the speculators layout.

From random weights, most of a short run would go into finding two circuits, so they are built in:

- A row's token reaches the output only through attention. So most heads attend to their own row,
  and replace its state with a linear fit of the target's next one. States that go in and come out
  mean the same, so the fit serves at every depth of a draft.
- A row pairs the state at one token with the token after it. So the other heads look for rows
  whose state shows the current token, and vote for what followed there: they copy.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from forerun.models.heads.network import Heads
from forerun.training.methods.material import InitialHeads, Material, fit, normed, whiten
from forerun.training.training_batch import TrainingBatch

_HEAD_SIZES = (128, 96, 80, 64, 32, 16, 8, 4, 2)
_FEWEST_HEADS = 4
_MLP_FACTOR = 2
# So large that the last two thirds of a head hardly turn, and can match tokens at any distance.
_ROPE_THETA = 1e9
_COPY_SHARE = 1 / 3
_OWN_ROW_SCORE = 6.0  # for each fast pair of dimensions
_MATCH_SCORE = 12.0
# In logits. A short run cannot grow the vote, so it starts high. One of low rank also stirs other
# tokens' logits, by the vote over the rank's root, and is held to what that may be.
_LOUDEST_VOTE = 25.0
_MOST_CROSSTALK = 1.4
# How much `fc` cares to give the target's own state, beside one from which the next follows.
_FIDELITY = 0.05

# The keys of a config that describe the heads rather than their decoder, with their defaults.
OUTER_SETTINGS = {
    "draft_vocab_size": None,
    "target_hidden_size": None,
    # Written out even when false, since readers disagree on what its absence means.
    "norm_before_residual": False,
    "norm_before_fc": False,
    "fc_norm": False,
    "norm_output": False,
}


def default_aux_layers(layers: int) -> tuple[int, ...]:
    """The layers whose inputs new heads read. The embedding says which token a row is at, and the
    last layer knows most of the next."""
    return tuple(sorted({0, layers * 3 // 4, layers}))


def eagle3(material: Material) -> InitialHeads:
    width = material.head.shape[1]
    fitting = [size for size in _HEAD_SIZES if width % size == 0]
    head_dim = next((size for size in fitting if size * _FEWEST_HEADS <= width), 2)
    start = _Start(material, head_dim)
    inner, ids = _MLP_FACTOR * width, material.token_ids
    is_drafted = torch.zeros(len(material.head), dtype=torch.bool, device=ids.device)
    layer = {
        **{f"self_attn.{name}": tensor for name, tensor in start.attention().items()},
        "mlp.gate_proj.weight": material.noise(inner, width),
        "mlp.up_proj.weight": material.noise(inner, width),
        "mlp.down_proj.weight": material.zeros(width, inner),
    }
    for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm"):
        layer[f"{name}.weight"] = material.zeros(width) + 1
    tensors = {
        "embed_tokens.weight": start.embedding,
        **{f"fc_norm.{index}.weight": gain for index, gain in enumerate(start.aux_gains)},
        "fc.weight": start.fc,
        **{f"layers.0.{name}": tensor for name, tensor in layer.items()},
        "norm.weight": start.final_gain,
        "lm_head.weight": start.head[ids],
        "d2t": ids - torch.arange(len(ids), device=ids.device),
        "t2d": is_drafted.index_fill(0, ids, True),
    }
    config = {
        "draft_vocab_size": len(ids),
        "eagle_aux_hidden_state_layer_ids": list(material.aux_layers),
        "fc_norm": True,
        "norm_before_residual": True,
        "transformer_layer_config": {
            "model_type": "llama",
            "vocab_size": len(material.head),
            "hidden_size": width,
            "intermediate_size": inner,
            "num_hidden_layers": 1,
            "num_attention_heads": width // head_dim,
            "num_key_value_heads": width // head_dim,
            "head_dim": head_dim,
            "attention_bias": True,
            "hidden_act": "silu",
            "rms_norm_eps": 1e-6,
            "max_position_embeddings": material.max_length,
            "rope_parameters": {"rope_type": "default", "rope_theta": _ROPE_THETA},
        },
    }
    return InitialHeads(config, tensors)


def to_speculators_layout(stored: InitialHeads, network: Heads) -> InitialHeads:
    tensors = {
        name.removeprefix("model.").replace("midlayer.", "layers.0."): tensor
        for name, tensor in stored.tensors.items()
    }
    given, outer = stored.config, (*OUTER_SETTINGS, "eagle_config")
    aux_key = "eagle_aux_hidden_state_layer_ids"
    flat = {k: v for k, v in given.items() if k not in (*outer, aux_key, "architectures")}
    config = {
        "transformer_layer_config": given.get("transformer_layer_config", flat),
        aux_key: list(network.aux_layers) or None,
        **{key: given[key] for key in outer if key in given},
    }
    return InitialHeads(config, tensors)


class _Start:
    """The fitted weights that new heads start from.

    The last `code` dimensions of the heads' state hold the first of a token's embedding.
    """

    def __init__(self, material: Material, head_dim: int) -> None:
        self._material, self._head_dim = material, head_dim
        self._code = 2 * (head_dim // 3)
        self.embedding = normed(whiten(material.embedding, material.token_ids).rows)
        self.head, self._to_state = whiten(material.head, material.token_ids)
        width = self.head.shape[1]
        self._kept = kept = width - self._code

        first = next(material.batches())
        rows = first.rows[first.positions > 1]  # a first token's states can be huge
        self.aux_gains = [
            1 / _size(normed(aux[rows]), 0).clamp(min=0.1) for aux in first.aux_hidden_states
        ]
        # The axes along which the target's states vary least are given up to the code.
        states = torch.cat([batch.hidden for batch in material.batches()]) @ self._to_state
        axes = torch.linalg.eigh(states.T.cov()).eigenvectors.flip(1)
        self.head, self._to_state = self.head @ axes, self._to_state @ axes
        size = _size(states)
        self.final_gain = size * torch.where(torch.arange(width).to(size) < kept, 0.8, 0.05)
        self._to_state /= size

        self.fc = material.zeros(width, len(first.aux_hidden_states) * width)
        self.fc[:kept] = self._fusion()
        self.fc[kept:, :width] = fit(map(self._current, material.batches()))[0]
        self._first_states = self._states(first)[rows]

    def attention(self) -> dict[str, Tensor]:
        """The attention layer's initial weights.

        Queries, keys and values read the token's embedding, and then the state.
        """
        material, head_dim, code = self._material, self._head_dim, self._code
        width, half = self.head.shape[1], head_dim // 2
        heads = width // head_dim
        copying = round(heads * _COPY_SHARE)
        split = (heads - copying) * head_dim
        queries, keys = (0.1 * material.noise(heads, head_dim, 2 * width) for _ in "qk")
        values, output = material.zeros(width, 2 * width), material.zeros(width, width)
        query_bias, key_bias = material.zeros(heads, head_dim), material.zeros(heads, head_dim)

        # Equal biases on the fast dimensions agree only at distance 0.
        own_row = (_OWN_ROW_SCORE * head_dim**0.5) ** 0.5
        for bias in (query_bias, key_bias):
            bias[: heads - copying, : max(1, half // 4)] = own_row
        # They have room for the axes that vary most. The residual carries the others unchanged.
        moved, output_bias = min(split, self._kept), material.zeros(width)
        step, bias = self._fit_next(self._states)
        step[:, width:] -= torch.eye(self._kept, width, device=step.device)
        values[:moved], output_bias[:moved] = step[:moved], bias[:moved]
        output.diagonal()[:moved] = 1

        slow = [at for at in range(head_dim) if at % half >= half - code // 2]
        shown = self._first_states[:, self._kept :]
        strength = (_MATCH_SCORE * head_dim**0.5 / max(1, code)) ** 0.5
        for index, at in enumerate(slow):
            key_strength = strength / shown.std(0).mean()
            queries[heads - copying :, at, index] = strength
            keys[heads - copying :, at, 2 * width - code + index] = key_strength
            key_bias[heads - copying :, at] = -key_strength * shown[:, index].mean()
        if copying:
            values[split:, :width], output[:, split:] = self._votes(width - split)
        return {
            "q_proj.weight": queries.flatten(0, 1),
            "q_proj.bias": query_bias.flatten(),
            "k_proj.weight": keys.flatten(0, 1),
            "k_proj.bias": key_bias.flatten(),
            "v_proj.weight": values,
            "v_proj.bias": material.zeros(width),
            "o_proj.weight": output,
            "o_proj.bias": output_bias,
        }

    def _votes(self, rank: int) -> tuple[Tensor, Tensor]:
        """Two factors that turn a token's embedding into a rise of its own logit."""
        ids = self._material.token_ids
        embedding, head = self.embedding[ids], self.head[ids] * self.final_gain
        left, sizes, right = torch.linalg.svd(head.T @ embedding / len(ids))
        vote = min(_LOUDEST_VOTE, _MOST_CROSSTALK * rank**0.5)
        return right[:rank], left[:, :rank] * vote / sizes[:rank].sum()

    def _fusion(self) -> Tensor:
        """The map from the aux hidden states to one near the target's last state, bent so that
        the next state follows from it almost as well as from all of them."""
        width = self.head.shape[1]

        def present(batch: TrainingBatch) -> tuple[Tensor, Tensor]:
            roots = batch.roots(batch.is_past_opening, 0)
            return self._read(batch)[roots], self._targets(batch)[roots]

        to_present, _ = fit(map(present, self._material.batches()), has_bias=False)
        to_next = self._fit_next(self._read)[0][:, width:]
        step = self._fit_next(self._targets)[0][:, width:]
        gram = step.T @ step + _FIDELITY * torch.eye(self._kept, device=step.device)
        fusion: Tensor = torch.linalg.solve(gram, step.T @ to_next + _FIDELITY * to_present)
        return fusion

    def _fit_next(self, inputs_of: Callable[[TrainingBatch], Tensor]) -> tuple[Tensor, Tensor]:
        """A linear fit of the target's next state, to a row's embedding and then these inputs."""

        def pairs(batch: TrainingBatch) -> tuple[Tensor, Tensor]:
            roots = batch.roots(batch.is_past_opening, 0)
            inputs = torch.cat([self.embedding[batch.tokens], inputs_of(batch)], 1)
            return inputs[roots], self._targets(batch)[roots + 1]

        return fit(map(pairs, self._material.batches()))

    def _read(self, batch: TrainingBatch) -> Tensor:
        aux_hidden_states = zip(batch.aux_hidden_states, self.aux_gains, strict=True)
        return torch.cat([normed(aux) * gain for aux, gain in aux_hidden_states], 1)

    def _states(self, batch: TrainingBatch) -> Tensor:
        return normed(self._read(batch) @ self.fc.T)

    def _targets(self, batch: TrainingBatch) -> Tensor:
        """The target's last states, on the axes that the heads keep."""
        return batch.hidden @ self._to_state[:, : self._kept]

    def _current(self, batch: TrainingBatch) -> tuple[Tensor, Tensor]:
        roots = batch.roots(batch.is_past_opening, 0)
        inputs = normed(batch.aux_hidden_states[0][roots + 1]) * self.aux_gains[0]
        return inputs, self.embedding[batch.tokens[roots], : self._code]


def _size(x: Tensor, axis: int | None = None) -> Tensor:
    return x.square().mean(axis).sqrt()
