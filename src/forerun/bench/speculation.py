"""Decoding speed with speculation against without, over a file of prompts."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

from forerun.bench.report import Report, setup_of
from forerun.bench.timing import Timing, take_turns
from forerun.engine.engine import Engine
from forerun.engine.request import Request
from forerun.errors import OptionError
from forerun.prompt_files import PromptRecord
from forerun.utils.progress import progress_bar

_OFF = 0
# The time of a shorter answer is mostly noise.
_LEAST_TOKENS = 32


@dataclass
class _RunTotals:
    """Sums over the runs of one draft length, beside those of the same prompts without drafts."""

    prompts: int = 0
    identical: int = 0
    plain_tokens: int = 0
    plain_seconds: float = 0.0
    tokens: int = 0
    seconds: float = 0.0
    drafted: int = 0
    accepted: int = 0
    worst: float | None = None  # the least speed-up of a run whose answers are long enough

    def add(self, plain: Timing, drafted: Timing) -> None:
        self.plain_tokens += plain.decode_tokens
        self.plain_seconds += plain.decode_seconds
        self.tokens += drafted.decode_tokens
        self.seconds += drafted.decode_seconds
        if plain.decode_tokens + len(plain.outputs) >= _LEAST_TOKENS * len(plain.outputs):
            rate = drafted.decode_tokens / drafted.decode_seconds
            speedup = rate * plain.decode_seconds / plain.decode_tokens
            self.worst = min(speedup, self.worst or speedup)
        for off, on in zip(plain.outputs, drafted.outputs, strict=True):
            self.prompts += 1
            self.identical += [a.token_ids for a in off.outputs] == [
                a.token_ids for a in on.outputs
            ]
            for answer in on.outputs:
                self.drafted += answer.spec_decode_metrics.num_draft_tokens
                self.accepted += answer.spec_decode_metrics.num_accepted_draft_tokens

    def columns(self) -> dict[str, Any]:
        plain_rate = _ratio(self.plain_tokens, self.plain_seconds)
        rate = _ratio(self.tokens, self.seconds)
        return {
            "prompts": self.prompts,
            "identical": self.identical,
            "plain_tokens_per_s": plain_rate,
            "tokens_per_s": rate,
            "speedup": _ratio(rate or 0, plain_rate or 0),
            "worst_speedup": self.worst,
            "tokens_per_step": _ratio(self.tokens, self.tokens - self.accepted),
            "acceptance_rate": _ratio(self.accepted, self.drafted),
        }


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole > 0 else None


def bench_speculation(
    engine: Engine,
    records: list[PromptRecord],
    sampling: dict[str, Any],
    lengths: Sequence[int | None],
    concurrency: int = 1,
    raw: bool = False,
) -> Report:
    """Times the prompts with and without speculation, by draft length and category.

    `lengths` are the draft lengths to try; None is the engine's own setting.
    """
    defaults = {"temperature": 0.0, "max_tokens": 96, "seed": 0} | sampling
    for record in records:
        record.request(engine.input_processor, defaults, raw)
    records = list(islice(cycle(records), max(len(records), concurrency)))
    settings = [_OFF, *dict.fromkeys(lengths)]
    if _OFF in settings[1:] or not engine.stats().speculation.drafters:
        raise OptionError("This benchmark compares with speculation off by itself; leave it on.")

    def requests_for(batch: list[PromptRecord], length: int | None) -> list[Request]:
        change = {"num_speculative_tokens": length}
        changed = [PromptRecord(record.place, record.fields | change) for record in batch]
        return [record.request(engine.input_processor, defaults, raw) for record in changed]

    tallies: dict[tuple[int | None, str], _RunTotals] = defaultdict(_RunTotals)
    batches = [records[at : at + concurrency] for at in range(0, len(records), concurrency)]
    turns = take_turns(engine, batches, settings, requests_for)
    with progress_bar("Timing", len(batches)) as advance:
        for batch, timings in zip(batches, turns, strict=True):
            advance(1)
            category = str(batch[0].fields.get("category", "all")) if concurrency == 1 else "all"
            for length in settings[1:]:
                for name in {category, "all"}:
                    tallies[length, name].add(timings[_OFF], timings[length])

    order = sorted(tallies, key=lambda key: (settings.index(key[0]), key[1] == "all", key[1]))
    own_length = engine.config.num_speculative_tokens or "auto"
    rows = [
        {"draft": str(length or own_length), "category": name, **tallies[length, name].columns()}
        for length, name in order
    ]
    stats = engine.stats().speculation
    acceptance = {
        name: d.acceptance_by_position() for name, d in stats.drafters.items() if d.proposed
    }
    setup = setup_of(engine) | {"drafter": engine.config.speculative_model or "default drafters"}
    return Report(setup, rows, stats.describe_drafters(), {"acceptance": acceptance})


def compare_drafters(reports: dict[str, Report]) -> Report:
    """One table of several drafters' totals. Each was timed in turns with its own plain runs."""
    rows = [
        {"drafter": name} | row
        for name, report in reports.items()
        for row in report.rows
        if row["category"] == "all"
    ]
    notes = [f"{name}: {note}" for name, report in reports.items() for note in report.notes]
    acceptance = {
        f"{name}: {drafter}": rates
        for name, report in reports.items()
        for drafter, rates in report.curves["acceptance"].items()
    }
    first = next(iter(reports.values()))
    setup = {key: value for key, value in first.setup.items() if key != "drafter"}
    return Report(setup, rows, notes, first.curves | {"acceptance": acceptance})
