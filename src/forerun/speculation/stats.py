"""What speculation has gained, drafter by drafter."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from typing import Literal

from forerun.outputs import SpecDecodeMetrics
from forerun.speculation.tree import Node


@dataclass
class DrafterStats:
    """One drafter's counts and times since the engine started."""

    state: Literal["active", "suspended", "failed"] = "active"
    steps: int = 0  # in which it could have drafted
    seconds: float = 0.0  # in the drafter itself
    row_seconds: float = 0.0  # estimated: its rows' part of the target's passes
    saved_seconds: float = 0.0  # estimated: the plain steps that its accepted tokens replaced
    first_choices: int = 0  # whose outcome is known, verified or not
    right_first_choices: int = 0
    proposed: int = 0  # rows verified
    accepted: int = 0
    # By position in the draft, from 0: drafts with a token of its there, and those accepted.
    proposed_at: Counter[int] = field(default_factory=Counter)
    accepted_at: Counter[int] = field(default_factory=Counter)

    @property
    def net_seconds(self) -> float:
        return self.saved_seconds - self.seconds - self.row_seconds

    def acceptance_by_position(self) -> list[float]:
        deepest = max(self.proposed_at, default=-1)
        return [self.accepted_at[at] / max(1, self.proposed_at[at]) for at in range(deepest + 1)]


@dataclass
class SpeculationStats:
    """Every drafter's figures. Those that the user asked for come first."""

    totals: SpecDecodeMetrics = field(default_factory=SpecDecodeMetrics)
    drafters: dict[str, DrafterStats] = field(default_factory=lambda: defaultdict(DrafterStats))
    seconds: float = 0.0  # of the steps that allowed drafts, and of the drafters outside them
    plain_step_seconds: float = 0.0  # estimated: a pass of one row; 0 until one has been timed

    def snapshot(self) -> "SpeculationStats":
        """A copy. Any thread may take it: each container is copied in one call."""
        totals = replace(
            self.totals,
            acceptance_histogram=self.totals.acceptance_histogram.copy(),
            draft_tokens_by_drafter=self.totals.draft_tokens_by_drafter.copy(),
            accepted_tokens_by_drafter=self.totals.accepted_tokens_by_drafter.copy(),
        )
        drafters = {
            name: replace(
                own, proposed_at=own.proposed_at.copy(), accepted_at=own.accepted_at.copy()
            )
            for name, own in self.drafters.copy().items()
        }
        return replace(self, totals=totals, drafters=drafters)

    @property
    def speedup(self) -> float:
        """Estimated from the measured cost of a plain step."""
        return self.speedup_of(*self.drafters.values())

    def speedup_of(self, *drafters: DrafterStats) -> float:
        net_seconds = sum(stats.net_seconds for stats in drafters)
        return 1 + net_seconds / self.seconds if self.seconds else 1.0

    def count_draft(
        self, metrics: SpecDecodeMetrics, drafted: list[Node], accepted: list[Node]
    ) -> None:
        for counts in (metrics, self.totals):
            _count(counts, drafted, accepted)
        for name, depth in {(node.drafter, node.depth) for node in drafted}:
            self.drafters[str(name)].proposed_at[depth - 1] += 1
        for node in drafted:
            self.drafters[str(node.drafter)].proposed += 1
        for node in accepted:
            stats = self.drafters[str(node.drafter)]
            stats.accepted += 1
            stats.accepted_at[node.depth - 1] += 1

    def describe_drafters(self) -> list[str]:
        lines = []
        for name, stats in self.drafters.items():
            if not stats.steps:
                continue
            # With counts, since a late position may have been drafted only once or twice.
            rates = ", ".join(
                f"{rate:.0%} of {stats.proposed_at[at]}"
                for at, rate in enumerate(stats.acceptance_by_position()[:8])
            )
            lines.append(
                f"{name}: {stats.accepted} of {stats.proposed} accepted"
                + (f" (by position {rates})" if rates else "")
                + f", {stats.seconds / max(self.seconds, 1e-9):.1%} of the time, "
                f"estimated speed-up {self.speedup_of(stats):.2f}x"
            )
        return lines


def _count(metrics: SpecDecodeMetrics, drafted: list[Node], accepted: list[Node]) -> None:
    metrics.num_spec_steps += 1
    metrics.num_draft_tokens += len(drafted)
    metrics.num_accepted_draft_tokens += len(accepted)
    histogram = metrics.acceptance_histogram
    histogram += [0] * (max(node.depth for node in drafted) + 1 - len(histogram))
    histogram[len(accepted)] += 1
    for nodes, by_drafter in (
        (drafted, metrics.draft_tokens_by_drafter),
        (accepted, metrics.accepted_tokens_by_drafter),
    ):
        for node in nodes:
            by_drafter[str(node.drafter)] = by_drafter.get(str(node.drafter), 0) + 1
