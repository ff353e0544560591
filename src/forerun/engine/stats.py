"""A snapshot of an engine's counters, and the periodic log line."""

import dataclasses
import time
from collections.abc import Callable

from forerun.cache.disk.tier import DiskStats
from forerun.outputs import SpecDecodeMetrics
from forerun.speculation.stats import SpeculationStats
from forerun.utils.log import logger

_LOG_SECONDS = 10.0


@dataclasses.dataclass
class TokenCounts:
    """Token totals since the engine started.

    A prompt counts in the step that finishes its prefill.
    """

    prompt: int = 0
    cached_prompt: int = 0
    generated: int = 0


@dataclasses.dataclass(frozen=True)
class EngineStats:
    """The snapshot of counters and KV use that `Engine.stats` returns.

    Later steps do not change it.
    """

    tokens: TokenCounts
    running: int  # sequences
    waiting: int
    preemptions: int
    kv_usage: float  # the share of the budget that sequences hold, from 0 to 1
    kv_blocks: int  # the budget, in blocks of a sequence that keeps all its KV
    block_size: int
    speculation: SpeculationStats
    disk: DiskStats | None = None  # with `prefix_cache_dir`

    @property
    def kv_tokens(self) -> int:
        return self.kv_blocks * self.block_size


def emitted_tokens(drafts: SpecDecodeMetrics) -> int:
    """The tokens that verified drafts gave: those accepted, and a bonus token for each draft."""
    return drafts.num_accepted_draft_tokens + drafts.num_spec_steps


def system_efficiency(drafts: SpecDecodeMetrics) -> float:
    """Tokens emitted for each row verified: 1 if every draft is a chain that is accepted whole."""
    return emitted_tokens(drafts) / max(1, drafts.num_draft_tokens + drafts.num_spec_steps)


class StatsLog:
    """Logs throughput, load and draft figures every ten seconds of work."""

    def __init__(self, stats: Callable[[], EngineStats], tokens: TokenCounts) -> None:
        self._stats = stats
        self._tokens = tokens
        self.restart()

    def restart(self) -> None:
        """Starts a new period. Call it after a pause, so that the rates leave the pause out."""
        self._since = time.monotonic()
        self._before = dataclasses.replace(self._tokens)

    def write_if_due(self) -> None:
        seconds = time.monotonic() - self._since
        if seconds < _LOG_SECONDS:
            return
        stats = self._stats()
        drafts = stats.speculation.totals
        logger.info(
            "Prompts %.1f tokens/s, answers %.1f tokens/s; %d running, %d waiting; KV %.1f%% used. "
            "Draft acceptance rate %.3f, system efficiency %.3f; %d accepted, %d drafted, "
            "%d emitted.",
            (stats.tokens.prompt - self._before.prompt) / seconds,
            (stats.tokens.generated - self._before.generated) / seconds,
            stats.running,
            stats.waiting,
            100 * stats.kv_usage,
            drafts.draft_acceptance_rate,
            system_efficiency(drafts),
            drafts.num_accepted_draft_tokens,
            drafts.num_draft_tokens,
            emitted_tokens(drafts),
        )
        for line in stats.speculation.describe_drafters():
            logger.info("  %s", line)
        self.restart()
