"""Gradient steps toward the target's distribution."""

from typing import Any

import torch
from torch import Tensor

from forerun.errors import ForerunError
from forerun.training.student import Student
from forerun.training.training_batch import TrainingBatch

# The share of one depth's roots that go on to the next. Deeper drafts are reached less often.
_DEEPER_SHARE = 0.35
# The softmax covers the commonest tokens, the batch's own, and a sample that stands for the rest.
_COMMON_TOKENS = 1024
_SAMPLED_TOKENS = 512
_COLUMN_MULTIPLE = 256  # so that shapes recur, and their kernels with them
# A draft is accepted as often as its distribution overlaps the target's, so the loss is mostly
# that. The divergence teaches where there is no overlap yet.
_OVERLAP_WEIGHT = 3.0
_DIVERGENCE_WEIGHT = 0.3
_WARM_UP = 0.03  # of the run
_TABLE_RATE_FACTOR = 30  # for a table of unit size. Its rows are seldom met.
_WEIGHT_DECAY = 0.1


class Trainer:
    """Distills the target into a `Student`, one optimizer step for each batch."""

    def __init__(self, student: Student, rate: float, seed: int) -> None:
        self.student = student
        self._seed = seed
        # For heads that are blind to the token before their own, the best guess is the mean over
        # all that might come there, which is what the divergence alone leads to.
        self._overlap_weight = _OVERLAP_WEIGHT if student.network.reads_tokens else 0.0
        tensors = student.parameters.values()
        groups: list[dict[str, Any]] = [
            {"params": [t for t in tensors if t.ndim == 2], "weight_decay": _WEIGHT_DECAY},
            {"params": [t for t in tensors if t.ndim == 1], "weight_decay": 0.0},
        ]
        dense = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
        self._rates: dict[torch.optim.Optimizer, float] = {dense: rate}
        if tables := list(student.tables.values()):
            sparse = torch.optim.SparseAdam(tables, betas=(0.0, 0.95))
            self._rates[sparse] = rate * _TABLE_RATE_FACTOR * tables[0].detach().std().item()

    def step(
        self, batch: TrainingBatch, commonest: Tensor, number: int, progress: float
    ) -> float | None:
        """Takes one gradient step.

        Returns the first draft's divergence from the target, in nats. `commonest` are the target's
        ids in that order, and `progress` is the share of the run that is done.
        """
        student = self.student
        rng = torch.Generator().manual_seed(self._seed + number)
        lots = torch.rand(len(batch.rows), generator=rng).to(student.device)
        roots = [
            batch.roots(batch.is_past_opening & (lots < _DEEPER_SHARE**depth), depth)
            for depth in range(student.depth)
        ]
        if not (roots := [own for own in roots if len(own)]):
            return None
        columns, log_weights = self._shortlist(batch, commonest, rng)
        wanted = (student.teacher_logits(batch, columns) + log_weights).log_softmax(1)
        divergences, overlaps = [], []
        for depth, logits in enumerate(student.logits(batch, roots, columns)):
            own, guessed = wanted[roots[depth] + depth + 1], (logits + log_weights).log_softmax(1)
            divergences.append((own.exp() * (own - guessed)).sum())
            overlaps.append(torch.minimum(own, guessed).exp().sum())
        gains = self._overlap_weight * torch.stack(overlaps)
        losses = _DIVERGENCE_WEIGHT * torch.stack(divergences) - gains
        (losses.sum() / len(roots[0])).backward()
        if not torch.nn.utils.clip_grad_norm_(student.parameters.values(), 1.0).isfinite():
            raise ForerunError("Training has diverged; start again with a lower --learning-rate.")

        factor = min(0.05 + progress / _WARM_UP, 1.0, max(0.02, 1 - progress))
        for optimizer, rate in self._rates.items():
            for group in optimizer.param_groups:
                group["lr"] = rate * factor
            optimizer.step()
            optimizer.zero_grad()
        return divergences[0].item() / len(roots[0])

    def _shortlist(
        self, batch: TrainingBatch, commonest: Tensor, rng: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """Columns of the logits, and the log of how many tokens each stands for."""
        ids = self.student.token_ids
        is_known = ids < len(commonest)  # published heads may draft ids that only pad
        is_certain = torch.isin(ids, torch.cat([batch.tokens, commonest[:_COMMON_TOKENS]]))
        certain, rest = is_certain.nonzero()[:, 0], (is_known & ~is_certain).nonzero()[:, 0]
        count = _SAMPLED_TOKENS + -len(certain) % _COLUMN_MULTIPLE
        sampled = rest[torch.randperm(len(rest), generator=rng)[:count]]
        weights = torch.ones(len(certain) + len(sampled), device=ids.device)
        weights[len(certain) :] = len(rest) / max(1, len(sampled))
        return torch.cat([certain, sampled]), weights.log()

    def state(self) -> dict[str, Tensor]:
        state = dict(self.student.learnt())
        for name, tensor in self.student.learnt().items():
            for optimizer in self._rates:
                for key, value in optimizer.state.get(tensor, {}).items():
                    state[f"{name}/{key}"] = torch.as_tensor(value)
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        dense, *sparse = self._rates
        for full_name, value in state.items():
            name, _, key = full_name.partition("/")
            tensor = self.student.learnt()[name]
            if not key:
                tensor.data.copy_(value)
            elif name in self.student.tables and key == "step":
                sparse[0].state[tensor][key] = int(value)
            else:
                optimizer = sparse[0] if name in self.student.tables else dense
                optimizer.state[tensor][key] = value.to(tensor.device, copy=True)
