"""Training samples as one flat list of rows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from forerun.training.features import TrainingSample


class TrainingBatch:
    """Some samples' tokens and hidden states, with a row for each token but a sample's first.

    A row is a root, as the engine meets one: a new token, and the state that gave it.

    A draft at depth d (from 0) after row i has read tokens[i + d]. It should match what the target
    makes of hidden[i + d + 1], which was tokens[i + d + 1].
    """

    def __init__(self, samples: Sequence[TrainingSample], device: torch.device) -> None:
        def joined(parts: list[Tensor]) -> Tensor:
            return torch.cat(parts).to(device)

        self.hidden, *self.aux_hidden_states = joined([t.states for t in samples]).float().unbind(1)
        self.tokens = joined([t.tokens[1:] for t in samples])
        positions = [torch.arange(1, len(t.tokens)) for t in samples]
        self.positions = joined(positions)
        self.rows = torch.arange(len(self.tokens), device=device)
        self.first_rows = self.rows - self.positions + 1  # of each row's sample
        self.later_rows = joined([own.flip(0) - 1 for own in positions])
        pairs = list(zip(positions, samples, strict=True))
        self.is_past_opening = joined([own >= t.start for own, t in pairs])
        self.is_answer = joined([own >= t.answer_start for own, t in pairs])

    def roots(self, chosen: Tensor, depth: int) -> Tensor:
        """Those of the chosen rows whose text goes on far enough to judge a draft so deep."""
        return self.rows[chosen & (self.later_rows > depth)]
