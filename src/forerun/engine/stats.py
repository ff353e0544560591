"""Totals since the engine started, and the periodic log line."""

import dataclasses
import time

from forerun.engine.scheduler import Scheduler
from forerun.outputs import SpecDecodeMetrics
from forerun.speculation.stats import SpeculationStats
from forerun.utils.log import logger

_LOG_SECONDS = 10.0


@dataclasses.dataclass
class Totals:
    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    generated_tokens: int = 0


def emitted_tokens(drafts: SpecDecodeMetrics) -> int:
    """Each verified draft gives its accepted tokens, and one of the target's own."""
    return drafts.num_accepted_draft_tokens + drafts.num_spec_steps


def system_efficiency(drafts: SpecDecodeMetrics) -> float:
    """Tokens emitted for each row verified: 1 if every draft is a chain that is accepted whole."""
    return emitted_tokens(drafts) / max(1, drafts.num_draft_tokens + drafts.num_spec_steps)


class StatsLog:
    def __init__(self, totals: Totals, scheduler: Scheduler, speculation: SpeculationStats) -> None:
        self._totals = totals
        self._scheduler = scheduler
        self._speculation = speculation
        self.restart()

    def restart(self) -> None:
        """Call when work starts after a pause, so that the rates leave the pause out."""
        self._since = time.monotonic()
        self._before = dataclasses.replace(self._totals)

    def write_if_due(self) -> None:
        seconds = time.monotonic() - self._since
        if seconds < _LOG_SECONDS:
            return
        pool, drafts = self._scheduler.pool, self._speculation.totals
        logger.info(
            "Prompts %.1f tokens/s, answers %.1f tokens/s; %d running, %d waiting; KV %.1f%% used. "
            "Draft acceptance rate %.3f, system efficiency %.3f; %d accepted, %d drafted, "
            "%d emitted.",
            (self._totals.prompt_tokens - self._before.prompt_tokens) / seconds,
            (self._totals.generated_tokens - self._before.generated_tokens) / seconds,
            len(self._scheduler.running),
            len(self._scheduler.waiting),
            100 * (1 - pool.available / pool.count),
            drafts.draft_acceptance_rate,
            system_efficiency(drafts),
            drafts.num_accepted_draft_tokens,
            drafts.num_draft_tokens,
            emitted_tokens(drafts),
        )
        for line in self._speculation.describe_drafters():
            logger.info("  %s", line)
        self.restart()
