"""Where each of transformers' modules lies among a loaded model's matrices.

Loading cuts some modules into parts, and a GGUF file has others cut or reordered already. An
adapter was trained on the whole modules, so its factors are cut in the same way.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.backends.cache_spec import RecurrentState
from forerun.backends.graph import trace
from forerun.backends.ops import ClampedSwiglu, Experts, Matrix, Ops, Tensor
from forerun.checkpoints.weight_reader import WeightReader
from forerun.models.blocks import runs_by_group
from forerun.models.model import Model
from forerun.models.prefill_shortcut import layers_that_keep

_Order = NDArray[np.intp]
# The same module in a multimodal model, and in other versions of transformers.
_SPELLINGS = {
    r"^(model\.)?language_model\.(model\.)?(?!lm_head)|^backbone\.": "model.",
    r"^language_model\.": "",
    r"^model\.embeddings$": "model.embed_tokens",
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.self_attn\.g_proj$": ".self_attn.gate_proj",
    r"^(model|transformer)\.": "",
}


class Part(NamedTuple):
    """A matrix that holds these rows of a module, with its columns in this order."""

    matrix: Matrix
    rows: _Order
    columns: _Order | slice = slice(None)
    is_transposed: bool = False


class Target(NamedTuple):
    """A module, as the parts that it was loaded in."""

    parts: Sequence[Part]

    @property
    def shape(self) -> tuple[int, int]:
        first = self.parts[0]
        inputs = first.matrix.outputs if first.is_transposed else first.matrix.inputs
        return sum(len(part.rows) for part in self.parts), inputs


def module_key(name: str) -> str:
    """What all spellings of a module's name have in common."""
    for pattern, replacement in _SPELLINGS.items():
        name = re.sub(pattern, replacement, name)
    return name


class Targets:
    """The modules of a model that an adapter can change, by their `module_key`."""

    def __init__(self, model: Model, reader: WeightReader) -> None:
        self.linears: dict[str, Target] = {}
        self.embeddings: dict[str, Matrix] = {}
        # For a layer's experts, their stacked parameters by name, with a target for each expert.
        self.stacks: dict[str, dict[str, list[Target]]] = {}
        self.layers_with_kv = layers_that_keep(model)

        def forward(ops: Ops) -> list[Tensor]:
            x = model.embed(ops)
            for layer in model.layers:
                x = layer(ops, x)
            return [model.logits(ops, model.finish(ops, x))]

        multiplied: list[Matrix] = []
        states: list[RecurrentState] = []
        for operation, arguments, _ in trace(forward, 0).steps:
            if operation == "embed":
                self.embeddings[module_key(arguments[0].name)] = arguments[0]
            elif operation in ("linears", "head_linears"):
                layers = arguments[1:] if operation == "linears" else arguments[1]
                multiplied += [layer.matrix for layer in layers]
            elif operation == "experts":
                multiplied += [one for expert in arguments[2].members for one in expert if one]
                self._add_stacks(arguments[2])
            elif operation == "recur" and arguments[-1].state.delta_rule:
                states.append(arguments[-1].state)

        parts: dict[str, list[Part]] = defaultdict(list)
        for matrix in dict.fromkeys(multiplied):
            name, rows = reader.parts.get(matrix, (matrix.name, _all_rows(matrix)))
            is_head = matrix is model.head.matrix  # which may have the embedding's name
            parts["lm_head" if is_head else module_key(name)].append(Part(matrix, rows))
        self.linears = {key: Target(own) for key, own in parts.items()}
        for key in parts:
            if key.endswith(".k_b_proj.0"):
                self._join_latent_heads(key.removesuffix(".k_b_proj.0"))
            elif key.endswith(".indexer.q_proj"):
                own = key.removesuffix(".q_proj")
                pair = [self._matrix(f"{own}.{part}_proj") for part in "qk"]
                self.linears[f"{own}.index_qk_proj"] = _one_below_another(pair)
        for state in states:
            self._restore_delta_net(f"layers.{state.layer}.linear_attn", state)

    def _matrix(self, key: str) -> Matrix:
        [part] = self.linears[key].parts
        return part.matrix

    def _add_stacks(self, experts: Experts) -> None:
        """transformers 5 holds a layer's experts as two parameters."""
        inputs = []
        for gate, up, _ in experts.members:
            if gate and isinstance(experts.activation, ClampedSwiglu):  # gpt-oss interleaves them
                rows = 2 * _all_rows(up)
                inputs.append(Target([Part(gate, rows), Part(up, rows + 1)]))
            else:
                inputs.append(_one_below_another([gate, up] if gate else [up]))
        first = experts.members[0]
        self.stacks[module_key(first.up.name.rsplit(".", 2)[0])] = {
            "gate_up_proj" if first.gate else "up_proj": inputs,
            "down_proj": [_one_below_another([expert.down]) for expert in experts.members],
        }

    def _join_latent_heads(self, name: str) -> None:
        """Latent attention has kv_b_proj as two matrices for each head, the first transposed."""
        parts: list[Part] = []
        start = 0
        while f"{name}.k_b_proj.{(head := len(parts) // 2)}" in self.linears:
            keys, values = (self._matrix(f"{name}.{part}_b_proj.{head}") for part in "kv")
            parts.append(Part(keys, start + np.arange(keys.inputs), is_transposed=True))
            parts.append(Part(values, start + keys.inputs + _all_rows(values)))
            start += keys.inputs + values.outputs
        self.linears[f"{name}.kv_b_proj"] = Target(parts)

    def _restore_delta_net(self, name: str, state: RecurrentState) -> None:
        """Undoes what GGUF files do to Gated DeltaNet's projections."""
        if f"{name}.in_proj_qkv" not in self.linears:
            return
        qkv, gates = self._matrix(f"{name}.in_proj_qkv"), self._matrix(f"{name}.in_proj_z")
        if f"{name}.in_proj_ba" in self.linears:  # Qwen3-Next, which has the two as one
            run = gates.outputs // state.key_heads
            rows = runs_by_group(state.key_heads, q=state.key_dim, k=state.key_dim, v=run, z=run)
            parts = Part(qkv, np.concatenate([rows[own] for own in "qkv"])), Part(gates, rows["z"])
            self.linears[f"{name}.in_proj_qkvz"] = Target(parts)
        if not state.tiled:
            return
        heads = np.arange(state.heads).reshape(state.key_heads, -1).T.ravel()
        values = _all_rows(gates).reshape(state.heads, -1)[heads].ravel()
        keys = qkv.outputs - len(values)
        output = self._matrix(f"{name}.out_proj")
        reordered = {
            "in_proj_qkv": Part(qkv, np.concatenate([np.arange(keys), keys + values])),
            "in_proj_z": Part(gates, values),
            "in_proj_b": Part(self._matrix(f"{name}.in_proj_b"), heads),
            "in_proj_a": Part(self._matrix(f"{name}.in_proj_a"), heads),
            "out_proj": Part(output, _all_rows(output), values),
        }
        self.linears |= {f"{name}.{own}": Target([part]) for own, part in reordered.items()}


def _all_rows(matrix: Matrix) -> _Order:
    return np.arange(matrix.outputs)


def _one_below_another(matrices: Sequence[Matrix]) -> Target:
    parts, start = [], 0
    for matrix in matrices:
        parts.append(Part(matrix, start + _all_rows(matrix)))
        start += matrix.outputs
    return Target(parts)
