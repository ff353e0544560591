"""Credits the drafters after each step, and warns of one that does not pay."""

from collections import defaultdict

from forerun.speculation.drafter import AnyDrafter, VerifiedDraft
from forerun.speculation.planning.calibration import Calibration
from forerun.speculation.planning.pacing import CircuitBreaker
from forerun.speculation.stats import SpeculationStats
from forerun.utils.log import logger

# Steps that a drafter gets to show its worth before any warning.
_TRIAL_STEPS = 128
# If it has made so few guesses after so many of those steps, it is run whatever that costs.
_LEAST_GUESSES, _LAST_CHANCE = 6, 32
# Below this share of right first guesses the fault is in the guesses, above it in their cost.
_POOR_AGREEMENT = 0.3


class DrafterMonitor:
    """Keeps each drafter's statistics and circuit breaker, and feeds the calibration."""

    def __init__(self, calibration: Calibration) -> None:
        self.stats = SpeculationStats()
        self.breakers: dict[str, CircuitBreaker] = defaultdict(CircuitBreaker)
        self._calibration = calibration
        self._warned: set[str] = set()

    def credit(self, verified: VerifiedDraft, token_seconds: float, row_seconds: float) -> None:
        """Records a verified draft in the calibration and the statistics.

        An accepted token saved `token_seconds`, and each draft row cost `row_seconds`.
        """
        tree, accepted_path = verified.tree, verified.accepted_path
        # The token after each accepted node also judges the candidates that were pruned there.
        for node, token in zip(accepted_path.path, accepted_path.tokens, strict=True):
            for child in node.children.values():
                for claim in child.claims:
                    self._calibration.learn(claim, child.token == token)
                    if claim.kind.first_choice:
                        stats = self.stats.drafters[claim.kind.drafter]
                        stats.first_choices += 1
                        stats.right_first_choices += child.token == token
        drafted, accepted = tree.rows[1:], accepted_path.path[1:]
        if drafted:
            self.stats.count_draft(tree.sequence.metrics, drafted, accepted)
        for node in drafted:
            self.stats.drafters[str(node.drafter)].row_seconds += row_seconds
        for node in accepted:
            self.stats.drafters[str(node.drafter)].saved_seconds += token_seconds

    def judge_chain(
        self, verified: VerifiedDraft, drafter: AnyDrafter, step_seconds: float
    ) -> None:
        breaker = self.breakers[drafter.name]
        was_engaged = breaker.engaged
        breaker.record(len(verified.accepted_path.path) > 1, step_seconds)
        if breaker.engaged and not was_engaged:
            self.warn_once(
                drafter.name,
                f"The drafter {drafter.name} is suspended: its first token was accepted in under "
                f"{CircuitBreaker.LEAST_RATE:.0%} of its last {CircuitBreaker.WINDOW} drafts. "
                f"It will be tried again now and then. {drafter.advice}.",
            )
        elif was_engaged and not breaker.engaged:
            logger.info("The drafter %s is being accepted again, and has resumed.", drafter.name)

    def is_untried(self, drafter: AnyDrafter) -> bool:
        """Whether the drafter is about to be judged, and has hardly had the chance to guess."""
        stats = self.stats.drafters[drafter.name]
        return stats.first_choices < _LEAST_GUESSES and _LAST_CHANCE <= stats.steps < _TRIAL_STEPS

    def judge_worth(self, drafter: AnyDrafter, fixed: bool) -> None:
        stats = self.stats.drafters[drafter.name]
        if stats.steps < _TRIAL_STEPS or stats.net_seconds > 0.01 * self.stats.seconds:
            return
        agreement = stats.right_first_choices / max(1, stats.first_choices)
        if stats.first_choices and agreement < _POOR_AGREEMENT:
            cause = drafter.advice
        elif fixed:
            cause = "Its drafts cost more than they save; unset num_speculative_tokens"
        else:
            cause = "It costs too much beside this model; try a smaller drafter, or none"
        self.warn_once(
            drafter.name,
            f"The drafter {drafter.name} is not paying: {stats.right_first_choices} of its "
            f"{stats.first_choices} first guesses were right. {cause}.",
        )

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            logger.warning("%s", message)
