"""What speculation sees of a sequence."""

from dataclasses import dataclass, field
from typing import Any

from forerun.outputs import SpecDecodeMetrics
from forerun.sampling.sampler import Sampler


@dataclass(eq=False)
class Context:
    tokens: list[int]  # the prompt, then the answer so far
    prompt_length: int
    max_length: int  # the sequence ends when it has this many tokens
    sampler: Sampler
    prediction: list[int] = field(default_factory=list)
    block_table: list[int] = field(default_factory=list)
    metrics: SpecDecodeMetrics = field(default_factory=SpecDecodeMetrics)
    # By drafter name. It lives and dies with the sequence.
    drafter_states: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    def notes_of(self, drafter: str) -> dict[str, Any]:
        return self.drafter_states.setdefault(drafter, {})
