"""Draft heads whose weights learn. The network is the one that serves, read as serving reads it."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from forerun.backends.backend import Precision
from forerun.backends.torch.weights import TorchWeights, Weight, to_tensor
from forerun.checkpoints.heads import HeadsCheckpoint
from forerun.core.target import TargetModel
from forerun.models.heads.catalog import read_heads
from forerun.training.methods.catalog import METHODS
from forerun.training.ops import TrainingOps, fastest_type
from forerun.training.training_batch import TrainingBatch

# The depth to which heads without a limit are trained.
_UNROLLED_DEPTH = 3


class Student:
    """Heads in training. Their LM heads are frozen, and so are most methods' embeddings: they hold
    what the target knows of the many tokens that training hardly meets. So are routed experts,
    each of which meets few rows, and whose gradients would take many times the layer's memory."""

    def __init__(
        self, checkpoint: HeadsCheckpoint, target: TargetModel, device: torch.device
    ) -> None:
        self.base = target.source.open()
        self.device = device
        self._product_type = torch.float32 if target.precision.exact else fastest_type(device)
        self.network, reader = read_heads(checkpoint, self.base, target.tokenizer)
        self.reader = reader
        self.depth = self.network.depth or _UNROLLED_DEPTH
        self._weights = TorchWeights(device, Precision())
        self.parameters: dict[str, Tensor] = {
            name: self._weights.vector(array) for name, array in reader.vectors.items()
        }
        self.tables: dict[str, Tensor] = {}  # embeddings, whose gradients are sparse

        self._lm_heads = self.network.lm_heads | {self.base.head.matrix}
        embeddings = self.network.embeddings
        for matrix in {*reader.borrowed, *reader.matrices, *self._lm_heads}:
            values, name = to_tensor(matrix.read(), device), f"{matrix.name}.weight"
            if matrix not in self._lm_heads | embeddings and ".experts." not in name:
                values = self.parameters[name] = values.float()
            elif matrix in embeddings and METHODS[self.network.method].learns_embeddings:
                values = self.tables[name] = values.float()
            self._weights.matrices[matrix] = Weight(values, matrix.inputs)
        self.parameters = dict(sorted(self.parameters.items()))
        for tensor in self.learnt().values():
            tensor.requires_grad_()

        # The target's id for each of the heads' logits.
        if self.network.token_map is not None:
            self.token_ids = to_tensor(self.network.token_map, device)
        else:
            sizes = (matrix.outputs for matrix in self._lm_heads | embeddings)
            self.token_ids = torch.arange(min(sizes), device=device)

    def learnt(self) -> dict[str, Tensor]:
        return self.parameters | self.tables

    def teacher_logits(self, batch: TrainingBatch, columns: Tensor) -> Tensor:
        # A model's raw logits are too large for the eight bits of a bfloat16.
        ops = TrainingOps(
            self._weights, batch, self._lm_heads, self.token_ids[columns], torch.float32
        )
        logits: Tensor = self.base.logits(ops, batch.hidden)
        return logits

    def logits(
        self, batch: TrainingBatch, roots: Sequence[Tensor], columns: Tensor
    ) -> Iterator[Tensor]:
        """Yields each depth's logits at its roots, which are among those of the depth before."""
        network = self.network
        ops = TrainingOps(
            self._weights, batch, self._lm_heads, columns, self._product_type, network.kv_shape
        )
        x = network.read_target(ops, *(batch.aux_hidden_states or [batch.hidden]))
        before = batch.rows
        for depth, own in enumerate(roots):
            # Where the heads attend, every row of the text is a key, whether it is a root or not.
            rows = batch.rows if network.kv_shape and not depth else own
            ops.move_to(rows, depth)
            stage = network.stage(depth)
            x = stage.step(ops, x[torch.searchsorted(before, rows)])
            x, before = x[torch.searchsorted(rows, own)], own
            yield stage.logits(ops, x)

    @torch.no_grad()
    def hits(self, batch: TrainingBatch) -> list[Tensor]:
        """For each depth and each root in an answer: whether a greedy chain is right so far."""
        roots = [batch.roots(batch.is_answer, depth) for depth in range(self.depth)]
        roots = [own for own in roots if len(own)]
        columns = torch.arange(len(self.token_ids), device=self.device)
        right, found = torch.ones_like(batch.is_answer), []
        for depth, logits in enumerate(self.logits(batch, roots, columns) if roots else ()):
            own = roots[depth]
            right[own] &= self.token_ids[logits.argmax(1)] == batch.tokens[own + depth + 1]
            found.append(right[own])
        return found
