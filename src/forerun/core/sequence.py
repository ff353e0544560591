"""One stream of tokens: a prompt and one answer to it."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from forerun.backends.adapter import Adapter
from forerun.outputs import SpecDecodeMetrics
from forerun.sampling.sampler import Sampler

_State = TypeVar("_State")


@dataclass(eq=False)
class Sequence:
    """What the scheduler, the cache and the drafters know of one answer. Its block tables are
    `CacheManager`'s."""

    tokens: list[int]  # the prompt, then the answer so far
    prompt_length: int
    max_length: int  # the sequence ends when it has this many tokens
    sampler: Sampler
    prediction: list[int] = field(default_factory=list)
    metrics: SpecDecodeMetrics = field(default_factory=SpecDecodeMetrics)
    drafter_states: dict["DrafterState[Any]", Any] = field(default_factory=dict)

    computed: int = 0  # leading tokens whose KV has been committed
    block_hashes: list[bytes] = field(default_factory=list)
    cached_tokens: int | None = None  # found in the prefix cache when it first ran
    # A cache hit has no logits, so a sequence that needs its prompt's computes all of it.
    reads_cache: bool = True
    # Sequences share cached prefixes and learnt drafts only within one namespace.
    namespace: bytes = b""
    adapter: Adapter | None = None

    caller: Hashable = None  # callers take turns, and one caller's sequences run in order
    # Another choice of the same request, whose prompt this one waits to reuse.
    leader: "Sequence | None" = None
    runs_alone: bool = False  # it was in a step that failed, and may be the cause

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def is_decoding(self) -> bool:
        return self.generated > 0 and self.computed == len(self.tokens) - 1


class DrafterState(Generic[_State]):
    """A drafter's state for each sequence. It is made on first use, outlives a preemption, and
    ends with the sequence."""

    def __init__(self, create: Callable[[Sequence], _State]) -> None:
        self._create = create

    def of(self, sequence: Sequence) -> _State:
        if self not in sequence.drafter_states:
            sequence.drafter_states[self] = self._create(sequence)
        state: _State = sequence.drafter_states[self]
        return state
