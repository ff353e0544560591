"""The real speculator and planner, over a simulated machine with a fake clock."""

import logging
import math
import random
from types import SimpleNamespace

import pytest

from forerun import SamplingParams
from forerun.config.engine import EngineConfig
from forerun.core.cost_model import BatchShape, CostModel, Mixture
from forerun.core.sequence import Sequence
from forerun.sampling.sampler import Sampler, SamplingRules
from forerun.speculation.acceptance import Exact
from forerun.speculation.drafter import VerifiedDraft
from forerun.speculation.drafters.autoregressive import AutoregressiveDrafter
from forerun.speculation.expansion import Expansion
from forerun.speculation.planning.planner import RowPrices, StepLoad
from forerun.speculation.speculator import DrafterSet, Speculator

RIGHT, WRONG = 1, 2  # the target always says RIGHT
CURVES = {
    "flat": lambda rows: 1 + 0.004 * rows,
    "knee at 3": lambda rows: max(1, rows / 3),
    "knee at 8": lambda rows: max(1, rows / 8),
    "steps of 4": lambda rows: 0.3 + 0.7 * math.ceil(rows / 4),
    "dear second row": lambda rows: 1 if rows == 1 else 1.6 + 0.02 * rows,
    "no free rows": lambda rows: rows,
}


class Simulation(AutoregressiveDrafter):
    """Plays the clock, the backend, the engine and a drafter that is right at a set rate."""

    queue = None

    def __init__(self, curve, accuracy, draft_cost, length=None):
        super().__init__("model", self, CostModel(1e9))
        self.curve, self.accuracy, self.draft_cost = curve, accuracy, draft_cost
        self.now = 0.0
        self.random = random.Random(0)
        config = EngineConfig(model="simulated", num_speculative_tokens=length)
        drafter_set = DrafterSet([self], [self], [self])
        self.speculator = Speculator(
            config, drafter_set, Exact(self), CostModel(1e9), 9, lambda: self.now
        )

    def spend(self, rows, share=1.0):
        seconds = 0.1 * share * self.curve(rows) * self.random.lognormvariate(0, 0.05)
        self.now += seconds
        return seconds

    def begin(self, batch, tree):
        return Expansion(tree)

    def run(self, frontier):
        nodes = [(each.tree, node) for each, some in frontier.items() for node in some]
        self.spend(len(nodes), self.draft_cost)
        places = [tree.start + node.depth for tree, node in nodes]
        return [random.Random(place).random() < self.accuracy for place in places], BatchShape(
            len(nodes)
        )

    def sample(self, is_right, metadata=None):
        return [(RIGHT if is_right else WRONG, 0.7)]  # the confidence says nothing

    def sample_rows(self, is_right, metadata_of, count=1):
        return lambda row: self.sample(is_right[row])

    def speedup(self, tokens, batch=1):
        """Over plain decoding of so many more tokens in each of `batch` sequences."""
        rules = SamplingRules(SamplingParams(temperature=0), SimpleNamespace(), 9, ())
        sequences = []
        for index in range(batch):
            own = [RIGHT] * (2 + 5000 * index + int(self.now))
            sequences.append(Sequence(own, len(own) - 1, 10**9, Sampler(rules, own, 0)))
        started, speculator = self.now, self.speculator
        while (made := sum(sequence.generated - 1 for sequence in sequences)) < tokens * batch:
            step_started, load = self.now, StepLoad(BatchShape(batch), batch, batch)
            drafts = speculator.draft(sequences, load, lambda _, rows: rows)
            trees = drafts.trees.values()
            shape = BatchShape(sum(len(tree.rows) for tree in trees))
            speculator.planner.costs.record(shape, self.spend(shape.rows))
            verified_drafts = [
                VerifiedDraft(
                    t, speculator.rule.verify(t, speculator.rule.sample([t], [True] * 99)), None
                )
                for t in trees
            ]
            for tree, accepted_path, *_ in verified_drafts:
                tree.sequence.tokens += accepted_path.tokens
            speculator.learn(drafts, verified_drafts, shape, self.now - step_started)
        return made / batch * 0.1 * self.curve(batch) / (self.now - started)

    @property
    def drafted(self):
        return self.speculator.monitor.stats.totals.num_draft_tokens


def best_fixed_speedup(curve, accuracy, draft_cost, tokens):
    """Replays the same right and wrong guesses for every length, with no noise."""
    right = [random.Random(place).random() < accuracy for place in range(1, tokens + 40)]
    speedups = []
    for length in range(33):
        made = steps = 0
        while made < tokens:
            made += [*right[made : made + length], False].index(False) + 1
            steps += 1
        speedups.append(made / steps / (curve(length + 1) / curve(1) + length * draft_cost))
    return max(speedups)


@pytest.mark.parametrize(("accuracy", "draft_cost"), [(0.4, 0.05), (0.75, 0.05), (0.9, 0.3)])
@pytest.mark.parametrize("curve", CURVES)
def test_within_five_percent_of_the_best_fixed_length(curve, accuracy, draft_cost):
    simulation = Simulation(CURVES[curve], accuracy, draft_cost)
    best = best_fixed_speedup(CURVES[curve], accuracy, draft_cost, 1500)
    assert simulation.speedup(1500) >= 0.95 * best
    assert simulation.drafted > 0


@pytest.mark.parametrize("length", [None, 5])
def test_a_useless_drafter_costs_little_draws_one_warning_and_is_tried_again(length, caplog):
    simulation = Simulation(CURVES["knee at 3"], 0.0, 0.05, length)
    with caplog.at_level(logging.WARNING):
        simulation.speedup(200)
        assert len(caplog.messages) == 1
        assert simulation.speedup(2000) >= 0.98
    [warning] = caplog.messages
    assert ("is suspended" if length else "is not paying") in warning

    simulation.accuracy = 0.8
    simulation.speedup(1500)
    assert simulation.speedup(500) > 1.3


@pytest.mark.parametrize("length", [None, 5])
def test_idle_time_buys_no_probes(length):
    simulation = Simulation(CURVES["knee at 3"], 0.0, 0.5, length)
    simulation.speedup(200)
    speedups = []
    for _ in range(30):
        simulation.now += 600
        speedups.append(simulation.speedup(40))
    assert sum(speedups) / len(speedups) >= 0.98


def test_a_drafters_time_outside_a_step_is_part_of_the_whole():
    simulation = Simulation(CURVES["flat"], 0.5, 0.05, 2)
    simulation.learn = lambda *_: simulation.spend(1, share=10)
    simulation.speedup(20)
    stats = simulation.speculator.stats()
    assert stats.seconds == pytest.approx(simulation.now)
    assert 0.8 < stats.drafters["model"].seconds / stats.seconds < 1
    assert 0 < stats.speedup < 1 and simulation.drafted > 0


def test_a_few_early_misses_do_not_put_a_drafter_to_rest():
    simulation = Simulation(CURVES["knee at 3"], 0.0, 0.2)
    simulation.speedup(9)
    simulation.accuracy = 0.9
    assert simulation.speedup(100) > 1.3


@pytest.mark.parametrize("batch", [1, 32])
@pytest.mark.parametrize(("accuracy", "draft_cost"), [(0.0, 0.05), (0.0, 0.2), (0.3, 0.3)])
@pytest.mark.parametrize("curve", ["knee at 3", "steps of 4", "no free rows"])
def test_a_fresh_engines_first_short_answer_is_not_slower(curve, accuracy, draft_cost, batch):
    simulation = Simulation(CURVES[curve], accuracy, draft_cost)
    simulation.random.lognormvariate = lambda *_: 1.0
    # What a prompt's pass has taught of the model, and the sizes of the files.
    simulation.speculator.planner.costs = costs = CostModel(1e9, weight_bytes=1000)
    costs.record(BatchShape(64), 0.1 * CURVES[curve](64))
    simulation.costs.__init__(1e9, weight_bytes=int(1000 * draft_cost))
    # Only a pass can show that a second row takes a whole step, and that step is lost.
    lost = 1.3 if (curve, batch) == ("no free rows", 1) else 0.64
    assert simulation.speedup(32, batch) >= 32 / (32 + lost)


def test_drafts_rest_where_looking_for_them_costs_more_than_they_save():
    simulation = Simulation(CURVES["flat"], 0.0, 0.0)
    simulation.speculator.drafter_set.chosen.clear()  # as the default drafters are not
    simulation.propose = lambda batch: simulation.spend(1, share=0.1) and {}
    simulation.random.lognormvariate = lambda *_: 1.0
    assert 0.99 <= simulation.speedup(200) < 1


def test_a_mixtures_rows_are_priced_by_the_experts_that_they_add():
    """Of 64 experts, each row reads 8, which are half of the bytes of a plain step."""
    costs = CostModel(1e12, free_rows=1e3, mixture=Mixture(chosen=8 / 64, weight=8 / 9))
    costs.record(BatchShape(1), 1.0)
    numbers = random.Random(0)
    for rows in (2, 4, 16):
        picks = [{e for _ in range(rows) for e in numbers.sample(range(64), 8)} for _ in range(300)]
        expected = 0.5 + 0.5 * sum(map(len, picks)) / 300 / 8
        assert costs.seconds(BatchShape(rows)) == pytest.approx(expected, rel=0.02)


def test_a_good_drafter_draws_no_warning(caplog):
    with caplog.at_level(logging.WARNING):
        assert Simulation(CURVES["knee at 8"], 0.7, 0.05).speedup(1000) > 2
    assert not caplog.messages


def test_it_backs_off_under_load_and_comes_back():
    simulation = Simulation(CURVES["knee at 8"], 0.75, 0.05)
    stages = [simulation.speedup(200, batch) for batch in (1, 2, 8, 32, 1)]
    assert min(stages) >= 0.97
    assert min(stages[0], stages[-1]) > 2
    assert stages[1] > 1.7


def test_it_follows_a_machine_whose_costs_change():
    simulation = Simulation(CURVES["no free rows"], 0.75, 0.05)
    simulation.speedup(500)
    simulation.curve = lambda rows: 3 * CURVES["knee at 8"](rows)
    simulation.speedup(3000)
    assert simulation.speedup(500) > 2


def test_every_size_is_compared_not_just_those_up_to_the_first_dip():
    prices = RowPrices(1.0, [0, 0.1, 1.0, 1.0, 1.0, 3.0])
    assert prices.best([0.5, 0.9, 0.6, 0.7, 0.4]) == (pytest.approx(1.7), 4)
    assert prices.best([0.05, 0.05]) == (0, 0)
