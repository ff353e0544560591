"""Draft heads whose weights learn. The network is the one that serves, read as serving reads it."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from forerun.backends.backend import Precision
from forerun.backends.torch.weights import TorchWeights, Weight, to_tensor
from forerun.checkpoints.heads import HeadsCheckpoint
from forerun.core.target import TargetModel
from forerun.models.heads.eagle import Eagle
from forerun.models.heads.medusa import Medusa
from forerun.models.heads.mlp_speculator import MlpSpeculator
from forerun.speculation.drafters.heads.spec import read_heads
from forerun.training.batch import TrainingBatch
from forerun.training.ops import TrainingOps, fastest_type

# Of EAGLE, whose drafts have no limit.
_UNROLLED_DEPTH = 3


class Student:
    """LM heads and EAGLE's embedding stay as they are: they hold what the target knows of the
    many tokens that training hardly meets."""

    def __init__(
        self, checkpoint: HeadsCheckpoint, target: TargetModel, device: torch.device
    ) -> None:
        self.base = target.source.open()
        self.device = device
        self._product_type = torch.float32 if target.precision.exact else fastest_type(device)
        self.network, reader = read_heads(checkpoint, target, self.base)
        self.depth = self.network.depth or _UNROLLED_DEPTH
        self._weights = TorchWeights(device, Precision())
        self.parameters: dict[str, Tensor] = {
            name: self._weights.vector(array) for name, array in reader.vectors.items()
        }
        self.tables: dict[str, Tensor] = {}  # embeddings, whose gradients are sparse

        stages = self.network.stages if isinstance(self.network, MlpSpeculator) else []
        for matrix in {*reader.borrowed, self.base.head.matrix, *reader.matrices}:
            values, name = to_tensor(matrix.read(), device), f"{matrix.name}.weight"
            if not matrix.sensitive:
                values = self.parameters[name] = values.float()
            elif any(matrix is stage.embedding for stage in stages):
                values = self.tables[name] = values.float()
            self._weights.matrices[matrix] = Weight(values, matrix.inputs)
        self.parameters = dict(sorted(self.parameters.items()))
        for tensor in self.learnt().values():
            tensor.requires_grad_()

        # The target's id for each of the heads' logits.
        if self.network.token_map is not None:
            self.token_ids = to_tensor(self.network.token_map, device)
        else:
            sizes = (m.outputs for m in self._weights.matrices if m.sensitive)
            self.token_ids = torch.arange(min(sizes), device=device)

    def learnt(self) -> dict[str, Tensor]:
        return self.parameters | self.tables

    def teacher_logits(self, batch: TrainingBatch, columns: Tensor) -> Tensor:
        # A model's raw logits are too large for the eight bits of a bfloat16.
        ops = TrainingOps(self._weights, batch, self.token_ids[columns], torch.float32)
        logits: Tensor = self.base.logits(ops, batch.hidden)
        return logits

    def logits(
        self, batch: TrainingBatch, roots: Sequence[Tensor], columns: Tensor
    ) -> Iterator[Tensor]:
        """For each depth, after its roots, which must be among those of the depth before."""
        network = self.network
        ops = TrainingOps(self._weights, batch, columns, self._product_type, network.kv_shape)
        x, before = batch.hidden, batch.rows
        if isinstance(network, Eagle):  # every row of the text is a key
            x = network.step(
                ops, network.read_target(ops, *(batch.aux_hidden_states or [batch.hidden]))
            )
        for depth, own in enumerate(roots):
            x, before = x[torch.searchsorted(before, own)], own
            ops.move_to(own, depth)
            if isinstance(network, Medusa):
                group = next(i for i, heads in enumerate(network.groups()) if depth in heads)
                yield network.logits(ops, group, network.head(ops, depth, x))
            elif isinstance(network, MlpSpeculator):
                x = network.step(ops, depth, x)
                yield network.logits(ops, depth, x)
            else:
                assert isinstance(network, Eagle)
                x = network.step(ops, x) if depth else x
                yield network.logits(ops, x)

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
