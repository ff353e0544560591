"""One stream of tokens: a prompt and one answer to it."""

from dataclasses import dataclass, field
from typing import Any

from forerun.outputs import SpecDecodeMetrics
from forerun.sampling.sampler import Sampler


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # the prompt, then the answer so far
    prompt_length: int
    max_length: int  # the sequence ends when it has this many tokens
    sampler: Sampler
    prediction: list[int] = field(default_factory=list)
    block_table: list[int] = field(default_factory=list)
    metrics: SpecDecodeMetrics = field(default_factory=SpecDecodeMetrics)
    # By drafter name. It lives and dies with the sequence.
    drafter_states: dict[str, dict[str, Any]] = field(default_factory=dict)
    computed: int = 0  # leading tokens whose KV is in the cache
    block_hashes: list[bytes] = field(default_factory=list)
    num_cached_blocks: int = 0  # leading blocks that were offered to the prefix cache
    cached_tokens: int | None = None  # found in the prefix cache when it first ran
    # A cache hit has no logits, so a sequence that needs its prompt's computes all of it.
    reads_cache: bool = True
    # Another choice of the same request, whose prompt this one waits to reuse.
    leader: "Sequence | None" = None
    # Sequences share cached prefixes and learnt drafts only within one namespace.
    namespace: bytes = b""
    runs_alone: bool = False  # it was in a step that failed, and may be the cause

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def is_decoding(self) -> bool:
        return self.generated > 0 and self.computed == len(self.tokens) - 1

    def notes_of(self, drafter: str) -> dict[str, Any]:
        return self.drafter_states.setdefault(drafter, {})
