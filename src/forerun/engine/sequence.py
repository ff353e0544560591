"""One stream of tokens, as the scheduler sees it."""

from dataclasses import dataclass, field

from forerun.speculation.context import Context


@dataclass(eq=False)
class Sequence(Context):
    computed: int = 0  # leading tokens whose KV is in the cache
    block_hashes: list[bytes] = field(default_factory=list)
    published: int = 0  # leading blocks that were offered to the prefix cache
    cached_tokens: int | None = None  # found in the prefix cache when it first ran
    # A cache hit has no logits, so a sequence that needs its prompt's computes all of it.
    reads_cache: bool = True
    # Another choice of the same request, whose prompt this one waits to reuse.
    leader: "Sequence | None" = None
    runs_alone: bool = False  # it was in a step that failed, and may be the cause

    @property
    def is_decoding(self) -> bool:
        return self.generated > 0 and self.computed == len(self.tokens) - 1
