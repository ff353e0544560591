"""`Ops` for training: the torch backend's, with gradients through attention and no cache."""

from collections import defaultdict
from collections.abc import Collection

import torch
from torch import Tensor
from torch.nn.functional import embedding, linear, pad

from forerun.backends.cache_spec import KvShape
from forerun.backends.ops import Attention, Indexer, Linear, Matrix, Rotary
from forerun.backends.torch import functional
from forerun.backends.torch.ops import PlainOps
from forerun.backends.torch.weights import TorchWeights
from forerun.training.training_batch import TrainingBatch

# On a CPU, torch compiles and keeps a bfloat16 kernel for each shape, so shapes must recur.
_ROW_MULTIPLE = 32


def fastest_type(device: torch.device) -> torch.dtype:
    """The type for matrix products. bfloat16 is twice as fast in hardware, and slow without."""
    if device.type == "cuda":
        has_it = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_it = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if has_it else torch.float32


class TrainingOps(PlainOps):
    """Serves one batch, a depth at a time. `lm_heads` give logits only for `columns`.

    Only matrix products use `product_type`. Weights and all other arithmetic stay in float32.
    """

    def __init__(
        self,
        weights: TorchWeights,
        batch: TrainingBatch,
        lm_heads: Collection[Matrix],
        columns: Tensor,
        product_type: torch.dtype,
        kv_shape: KvShape | None = None,
    ) -> None:
        self.weights = weights
        self._batch = batch
        self._lm_heads = lm_heads
        self._columns = columns
        self._product_type = product_type
        self._kv_shape = kv_shape
        self._converted: dict[Matrix, Tensor] = {}  # once for all depths
        # By layer, and then by depth: roots, keys and values.
        self._seen: dict[int, list[tuple[Tensor, Tensor, Tensor]]] = defaultdict(list)
        self.move_to(batch.rows, 0)

    def move_to(self, roots: Tensor, depth: int) -> None:
        self._roots, self._depth = roots, depth

    @property
    def positions(self) -> Tensor:
        return self._batch.positions[self._roots] + self._depth

    def embed(self, table: Matrix) -> Tensor:
        tokens = self._batch.tokens[self._roots + self._depth]
        # As when serving, ids that only pad the target's vocabulary count as 0.
        tokens = tokens.where(tokens < table.outputs, 0)
        return embedding(tokens, self.weights.matrices[table].values, sparse=True).float()

    def linears(self, x: Tensor, *layers: Linear) -> list[Tensor]:
        padded = pad(x.to(self._product_type), (0, 0, 0, -len(x) % _ROW_MULTIPLE))
        return [self._product(padded, layer, len(x)) for layer in layers]

    def _product(self, x: Tensor, layer: Linear, rows: int) -> Tensor:
        def kept(tensor: Tensor) -> Tensor:
            is_lm_head = layer.matrix in self._lm_heads
            return tensor.index_select(0, self._columns) if is_lm_head else tensor

        if layer.matrix not in self._converted:
            weight = self.weights.matrices[layer.matrix].values
            self._converted[layer.matrix] = kept(weight).to(self._product_type)
        result = linear(x, self._converted[layer.matrix])[:rows].float()
        return result if layer.bias is None else result + kept(self.weights.vector(layer.bias))

    def angles(self, rotary: Rotary) -> tuple[Tensor, Tensor]:
        frequencies = self.weights.vector(rotary.frequencies)
        return functional.rotary_angles(self.positions, frequencies, rotary.scale)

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
        """Training texts are shorter than a published indexer's budget, so it chooses them all."""
        return self.attend(queries, keys, values, attention)

    def attend(
        self, queries: Tensor, keys: Tensor | None, values: Tensor | None, attention: Attention
    ) -> Tensor:
        """A row sees its text up to its root, at depth 0, and then its own chain of drafts."""
        seen = self._seen[attention.layer]
        if keys is not None:
            seen.append((self._roots, keys, keys if values is None else values))
        all_roots, all_keys, all_values = map(torch.cat, zip(*seen, strict=True))
        own, text = self._roots[:, None], seen[0][0]
        visible = all_roots == own
        visible[:, : len(text)] = (text <= own) & (text >= self._batch.first_rows[own])
        if attention.window:
            text_positions = self._batch.positions
            positions = [text_positions[roots] + depth for depth, (roots, *_) in enumerate(seen)]
            visible &= functional.within_reach(positions[-1], torch.cat(positions), attention)
        assert self._kv_shape
        shape = -1, *(attention.heads or (self._kv_shape.heads, self._kv_shape.head_dim))
        sinks = self.weights.optional(attention.sinks)
        return functional.attend(
            queries, all_keys.view(shape), all_values.view(shape), visible, attention, sinks
        )
