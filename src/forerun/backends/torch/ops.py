"""Implements `Ops` in plain PyTorch, on any device. Tensors are float32."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forerun.backends.cache_spec import NO_BLOCK
from forerun.backends.ops import (
    Activation,
    Attention,
    ClampedSwiglu,
    Convolution,
    Experts,
    Indexer,
    Linear,
    Matrix,
    NgramTable,
    Norm,
    Recurrence,
    Rotary,
)
from forerun.backends.torch import functional, recurrent
from forerun.backends.torch.batch import Batch, View
from forerun.backends.torch.cache import TorchKvCache
from forerun.backends.torch.pending import fill_in
from forerun.backends.torch.states import LayerStates
from forerun.backends.torch.transfer import upload
from forerun.backends.torch.walk import Action, Walk
from forerun.backends.torch.weights import TorchWeights, Weight, to_tensor


class PlainOps:
    """`Ops` in plain PyTorch, for one pass.

    Gradients flow through all but the operations that write to the cache.
    """

    def __init__(self, weights: TorchWeights, batch: Batch, cache: TorchKvCache | None) -> None:
        self.weights = weights
        self.batch = batch
        self.cache = cache
        self._angles: dict[Rotary, tuple[Tensor, Tensor]] = {}

    @property
    def tokens(self) -> Tensor:
        return self.batch.tokens

    @property
    def positions(self) -> Tensor:
        return self.batch.positions

    def embed(self, table: Matrix) -> Tensor:
        self.batch.check_tokens(table.outputs)
        fill_in(self.tokens, self.batch.pending, table.outputs)
        return self.weights.matrices[table].look_up(self.tokens)

    def embed_positions(self, table: Matrix, offset: int = 0) -> Tensor:
        self.batch.check_positions(table.outputs - offset)
        return self.weights.matrices[table].look_up(self.positions + offset)

    def embed_ngrams(self, table: NgramTable) -> Tensor:
        copies = (self.tokens + 1).float()[:, None].repeat(1, table.size)
        # The start-up checks' states hold noise, and no id may lie below -1.
        ids = self.convolve(copies, table.history).round().long().clamp(min=0) - 1
        return to_tensor(table.read(ids.cpu().numpy()), copies.device).float()

    def linear(self, x: Tensor, layer: Linear) -> Tensor:
        return self.linears(x, layer)[0]

    def linears(self, x: Tensor, *layers: Linear) -> list[Tensor]:
        results: list[Tensor] = []
        for product in self.weights.products(layers):
            result = self.multiply(x, product.weight, product.bias)
            results += self.split(result, *product.widths) if len(layers) > 1 else [result]
        return results

    def head_linears(self, x: Tensor, layers: Sequence[Linear]) -> Tensor:
        return self.concatenate(*map(self.linear, x.chunk(len(layers), -1), layers))

    def multiply(self, x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
        result = weight.multiply(x, self.weights.plain_type)
        return result if bias is None else result + bias

    def experts(self, x: Tensor, scores: Tensor, experts: Experts) -> Tensor:
        return self.each_expert(x, scores, experts, lambda inputs, matrix, product: product)

    def each_expert(
        self,
        x: Tensor,
        scores: Tensor,
        experts: Experts,
        adapted: Callable[[Tensor, Matrix, Tensor], Tensor],
    ) -> Tensor:
        """`experts`, one at a time. Each product becomes adapted(inputs, matrix, product)."""
        vectors = map(self.weights.optional, (experts.selection_bias, experts.scales))
        chosen, shares = functional.route(scores, experts, *vectors)

        def multiply(inputs: Tensor, index: int, part: int) -> Tensor:
            matrix = experts.members[index][part]
            assert matrix
            bias = self.weights.vector(experts.biases[part])[index] if experts.biases else None
            product = self.multiply(inputs, self.weights.matrices[matrix], bias)
            return adapted(inputs, matrix, product)

        total = x.new_zeros(len(x), experts.members[0].down.outputs, dtype=torch.float32)
        for index in chosen.unique().tolist():
            rows, ranks = (chosen == index).nonzero().T
            own = x[rows]
            gates = multiply(own, index, 0) if experts.members[index].gate else None
            answers = multiply(
                self.activate_expert(gates, multiply(own, index, 1), experts), index, 2
            )
            total = total.index_add(0, rows, answers * shares[rows, ranks, None])
        return total

    def activate_expert(self, gates: Tensor | None, ups: Tensor, experts: Experts) -> Tensor:
        activation = experts.activation
        if isinstance(activation, ClampedSwiglu):
            assert gates is not None
            return self.clamped_swiglu(gates, ups, activation)
        if gates is None:
            return self.activate(ups, activation)
        return self.gate(gates, ups, activation)

    def clamped_swiglu(self, gates: Tensor, x: Tensor, form: ClampedSwiglu) -> Tensor:
        return functional.clamped_swiglu(gates, x, form)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        bias = self.weights.optional(norm.bias)
        return functional.normalize(x, norm, self.weights.vector(norm.gain), bias)

    def rotate(self, x: Tensor, rotary: Rotary) -> Tensor:
        return functional.rotate(x, self.angles(rotary), rotary.head_dim)

    def angles(self, rotary: Rotary) -> tuple[Tensor, Tensor]:
        if rotary not in self._angles:
            positions, frequencies = self.positions, self.weights.vector(rotary.frequencies)
            self._angles[rotary] = functional.rotary_angles(positions, frequencies, rotary.scale)
        return self._angles[rotary]

    def scale_by_position(self, x: Tensor, strength: float, period: int) -> Tensor:
        periods = (self.positions // period).float()
        return x * (1 + strength * (1 + periods).log())[:, None]

    def attend(
        self, queries: Tensor, keys: Tensor | None, values: Tensor | None, attention: Attention
    ) -> Tensor:
        stores, table = self._store(attention.layer, keys, values)
        views = self.batch.views(table, attention)
        return self._attend_to(views, queries, stores, attention)

    def attend_sparsely(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        index_queries: Tensor,
        index_keys: Tensor,
        attention: Attention,
        indexer: Indexer,
    ) -> Tensor:
        stores, table = self._store(attention.layer, keys, values)
        (index_store, _), index_table = self._store(indexer.layer, index_keys, None)
        views, index_views = (self.batch.views(own, attention) for own in (table, index_table))
        narrowed = []
        for tree, view, index_view in zip(self.batch.trees, views, index_views, strict=True):
            held = index_store.index_select(0, index_view.slots)[:, 0].float()
            positions = upload(torch.tensor(tree.positions(tree.end - len(held))), held.device)
            visible = (positions >= 0)[None] if view.visible is None else view.visible
            own = index_queries[view.rows]
            visible = functional.chosen_keys(
                own, held, positions - attention.first_position, visible, indexer
            )
            narrowed.append(view._replace(visible=visible))
        return self._attend_to(narrowed, queries, stores, attention)

    def _store(
        self, layer: int, keys: Tensor | None, values: Tensor | None
    ) -> tuple[tuple[Tensor, Tensor], int]:
        """Stores whichever are given. Returns all the layer's KV, and its block table."""
        assert self.cache is not None
        stores, table = self.cache.layers[layer], self.cache.spec.places[layer].table
        for store, new in zip(stores, (keys, values), strict=True):
            if new is None:
                continue
            if store.dtype == torch.float16:
                new = new.clamp(torch.finfo(store.dtype).min, torch.finfo(store.dtype).max)
            new = new.to(store.dtype).view(-1, *store.shape[1:])
            store.index_copy_(0, self.batch.slots(table), new)
        return stores, table

    def _attend_to(
        self, views: list[View], queries: Tensor, stores: Sequence[Tensor], attention: Attention
    ) -> Tensor:
        results, sinks = [], self.weights.optional(attention.sinks)
        for rows, slots, visible in views:
            keys, values = (store.index_select(0, slots).float() for store in stores)
            results.append(
                functional.attend(queries[rows], keys, values, visible, attention, sinks)
            )
        return results[0] if len(results) == 1 else torch.cat(results)

    def convolve(self, x: Tensor, convolution: Convolution) -> Tensor:
        assert self.cache is not None
        held, back = self.cache.states.layers[convolution.state], convolution.state.rows
        weights, results = self.weights.vector(convolution.weights), []
        for walk in self.batch.walks:
            inputs = torch.cat([held.read(walk.source), x[walk.rows.start : walk.rows.stop]])
            parents = torch.tensor([*range(-back - 1, -1), *walk.parents]) + back
            results.append(recurrent.convolve(inputs, upload(parents, x.device), weights))
            for action, slot, end in walk.moves:
                if action == Action.SAVE:
                    held.slots[slot] = inputs[end - walk.rows.start :][:back]
            _log_drafts(x, walk, held)
        sums, bias = torch.cat(results), self.weights.optional(convolution.bias)
        return self.activate(sums if bias is None else sums + bias, convolution.activation)

    def recur(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        steps: Tensor,
        betas: Tensor | None,
        recurrence: Recurrence,
    ) -> Tensor:
        assert self.cache is not None
        inputs, held = (
            (queries, keys, values, steps, betas),
            self.cache.states.layers[recurrence.state],
        )
        rates, step_bias = map(self.weights.vector, (recurrence.rates, recurrence.step_bias))
        out = self.walk(inputs, rates, step_bias, recurrence, held)
        if recurrence.skip is None:
            return out
        skips = self.weights.vector(recurrence.skip).expand(len(out), -1)
        return self.add(out, self.gate(skips, values, "identity"))

    def walk(
        self,
        inputs: recurrent.Inputs,
        rates: Tensor,
        step_bias: Tensor,
        recurrence: Recurrence,
        held: LayerStates,
    ) -> Tensor:
        """The recurrence without its skip."""
        state = recurrence.state
        queries, updates = recurrent.prepare(inputs, rates, step_bias, recurrence)
        out = updates.new_empty(len(updates), state.heads, state.value_dim)
        for walk in self.batch.walks:
            matrices = kept = held.read(walk.source)
            for action, first, end in walk.moves:
                if action == Action.RUN:
                    for row in range(first, end):
                        update = recurrent.unpack(updates[row], state)
                        matrices = recurrent.advance(matrices, update, state)
                        out[row] = recurrent.read(matrices, queries[row], state)
                elif action == Action.SAVE:
                    held.slots[first] = matrices
                elif action == Action.KEEP:
                    kept = matrices
                else:
                    matrices = kept
            _log_drafts(updates, walk, held)
        return out.flatten(1)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return functional.ACTIVATIONS[activation](x)

    def gate(self, gates: Tensor, x: Tensor, activation: Activation) -> Tensor:
        factors = self.activate(gates, activation)
        if factors.shape == x.shape:
            return factors * x
        return (factors[..., None] * x.reshape(*factors.shape, -1)).flatten(-2)

    def dots(self, a: Tensor, b: Tensor, runs: int) -> Tensor:
        return (a * b).reshape(len(a), runs, -1).sum(-1)

    def signed_sqrt(self, x: Tensor) -> Tensor:
        return x.sign() * x.float().abs().clamp(min=1e-6).sqrt()

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return a + b

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    def concatenate(self, *parts: Tensor) -> Tensor:
        return torch.cat(parts, -1)

    def select(self, x: Tensor, columns: NDArray[np.int32]) -> Tensor:
        return x.index_select(-1, self.weights.vector(columns, torch.int64))

    def split(self, x: Tensor, *widths: int) -> list[Tensor]:
        return list(x.split_with_sizes(widths, -1))


def _log_drafts(rows: Tensor, walk: Walk, held: LayerStates) -> None:
    if walk.log != NO_BLOCK:
        drafts = rows[walk.drafts.start : walk.drafts.stop]
        held.log[walk.log : walk.log + len(drafts)] = drafts
