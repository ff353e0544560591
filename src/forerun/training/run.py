"""One run: the target generates data, the heads train on it, and the engine evaluates them."""

import gc
from collections.abc import Callable
from pathlib import Path

import torch

from forerun.checkpoints.heads import HeadsCheckpoint, find_heads
from forerun.checkpoints.repository import Repository
from forerun.config.engine import EngineConfig
from forerun.config.training import TrainingConfig
from forerun.errors import ForerunError
from forerun.models.heads.catalog import read_heads
from forerun.training import export
from forerun.training.data_generator import DataGenerator
from forerun.training.data_loader import DataLoader
from forerun.training.evaluation import try_out
from forerun.training.features import Features
from forerun.training.methods.catalog import METHODS
from forerun.training.methods.material import Material
from forerun.training.plan import TrainingPlan
from forerun.training.prompt_source import ANSWERS_A_ROW
from forerun.training.schedule import ByCounts, ByTime, Schedule
from forerun.training.student import Student
from forerun.training.trainer import Trainer
from forerun.training.training_batch import TrainingBatch
from forerun.training.workspace import Workspace
from forerun.utils.log import logger

# Reports and checkpoints come this often, unless they would then take more than their share.
_REPORT_SECONDS = 30.0
_REPORT_SHARE = 0.03
_HELD_OUT_A_REPORT = 6
# For each dimension of the model's state. Below the first, the linear fits mean nothing.
_FEWEST_TOKENS = 4
_FEW_TOKENS = 50
_POOR_AGREEMENT = 0.15

Clock = Callable[[], float]


def train(config: EngineConfig, options: TrainingConfig, clock: Clock) -> list[str]:
    """Trains heads, and returns the results as sentences. `clock` counts from the start."""
    workspace = Workspace(Path(options.output).expanduser())
    workspace.check_output(options.force)
    plan = TrainingPlan(config, options)
    if config.threads:
        torch.set_num_threads(config.threads)
    with workspace.opened(plan.settings(), options.force):
        try:
            return _Run(plan, workspace, clock).finish()
        except KeyboardInterrupt:
            logger.info("Stopped. The same command resumes.")
            raise


class _Run:
    def __init__(self, plan: TrainingPlan, workspace: Workspace, clock: Clock) -> None:
        self._plan, self._workspace = plan, workspace
        self._features = Features(workspace.features)
        self._progress, self._saved_weights = workspace.load()
        earlier = self._progress.seconds
        self._clock: Clock = lambda: earlier + clock()
        self._trainer: Trainer | None = None
        if earlier:
            logger.info("Resuming after %s and %d steps.", _span(earlier), self._progress.steps)

    def finish(self) -> list[str]:
        progress, plan, workspace = self._progress, self._plan, self._workspace
        while progress.done < 1:
            if progress.goal is None:
                self._generate()
                gc.collect()  # the engine has cycles
            self._train()

        student = self._open_trainer().student
        heads = export.in_memory(_heads_in(workspace.start))
        heads.tensors.update(export.joined(student.learnt(), student.reader))
        export.write_heads(workspace.finished, heads, plan.method, plan.target)
        results = self._evaluate(student)
        export.write_card(workspace.finished, plan.method, student.network, plan.target, results)
        workspace.publish()
        return results

    def _schedule(self) -> Schedule:
        options = self._plan.options
        if options.conversations and options.steps:
            return ByCounts(options.conversations, options.steps)
        # Kept for the export, the last measurements, and loading the model once more.
        reserve = min(max(0.05 * options.seconds, 10), 60) + 2 * self._progress.loading_seconds
        end = max(1.0, options.seconds - reserve)
        return ByTime(self._clock, end, self._plan.generation_share)

    def _generate(self) -> None:
        plan, progress, features = self._plan, self._progress, self._features
        features.drop([i for i in self._learnt_from() if i < progress.first_index])
        started = self._clock()
        generator = DataGenerator(plan.generation_engine_config(), plan.aux_layers, plan.scripts)
        progress.loading_seconds = self._clock() - started
        if not self._learnt_from():
            progress.first_second = self._clock()
        schedule, index, reported = self._schedule(), progress.first_index, started

        def has_room() -> bool:
            promised = (len(generator) + 1) * plan.most_bytes_each
            return features.total_bytes() + promised <= plan.most_bytes

        self._save()
        while not schedule.generation_is_over(progress):
            while len(generator) < plan.at_once and schedule.may_start(index) and has_room():
                if index not in features:
                    generator.start(index)
                index += 1
            if not len(generator):
                break
            for finished in generator.step():
                features.save(*finished)
            if self._clock() - reported >= _REPORT_SECONDS:
                reported = self._clock()
                self._save()
                sizes = len(features.indices()), features.total_bytes() / 1e9
                logger.info("%s Writing: %d conversations, %.2f GB.", self._time(), *sizes)
        for unfinished in generator.cut_short():
            features.save(*unfinished)
        if not progress.tokens:
            self._check_enough(is_out_of_time=schedule.generation_is_over(progress))
        progress.goal = schedule.goal(progress, index)
        self._save()

    def _check_enough(self, is_out_of_time: bool) -> None:
        tokens = sum(len(self._features.tokens(index)) for index in self._learnt_from())
        least = _FEWEST_TOKENS * self._plan.target.source.outline.hidden_size
        if is_out_of_time and (tokens < least or not self._held_out()):
            self._save()
            lack = (
                f"{least:,} are the least" if tokens < least else "no held-out answer was reached"
            )
            raise ForerunError(
                f"The time budget is too short to learn anything: the model wrote {tokens:,} "
                f"tokens, and {lack}. Run this again with a longer --time-budget; what is written "
                "is kept."
            )

    def _train(self) -> None:
        plan, progress, schedule = self._plan, self._progress, self._schedule()
        indices = self._learnt_from()
        if not indices:  # time ran out while the model was loading for a further round
            progress.done = 1.0
            return
        vocab_size = plan.target.source.outline.vocab_size
        data_loader = DataLoader(self._features, indices, vocab_size, plan.device, plan.seed)
        logger.info("%s Learning from %s tokens.", self._time(), f"{data_loader.tokens:,}")
        if not (self._workspace.start / "config.json").exists():
            self._write_initial_heads(data_loader)
        trainer = self._open_trainer()

        losses: list[float] = []
        due = self._clock() + _REPORT_SECONDS
        assert progress.goal is not None
        while progress.done < progress.goal:
            started = self._clock()
            batch = data_loader.batch(progress.steps - progress.first_step)
            loss = trainer.step(batch, data_loader.commonest, progress.steps, progress.done)
            losses += [] if loss is None else [loss]
            progress.steps += 1
            seconds = self._clock() - started
            progress.done = schedule.after_step(progress, seconds, data_loader.steps_an_epoch)
            if self._clock() >= due and progress.done < progress.goal:
                started = self._clock()
                self._report(trainer.student, losses)
                self._save(trainer)
                seconds = self._clock() - started
                due, losses = self._clock() + max(_REPORT_SECONDS, seconds / _REPORT_SHARE), []

        progress.tokens += data_loader.tokens
        progress.first_index, progress.first_step = indices[-1] + 1, progress.steps
        progress.goal = None
        self._save(trainer)

    def _write_initial_heads(self, data_loader: DataLoader) -> None:
        plan, method = self._plan, METHODS[self._plan.method]
        if plan.init and method.is_part_of_a_model:
            target = plan.target
            _, reader = read_heads(plan.init[0], target.source.open(), target.tokenizer)
            heads = export.as_read(reader, export.stored_type(target))
        elif plan.init:
            checkpoint, network = plan.init
            heads = method.convert(export.in_memory(checkpoint), network)
        else:
            assert method.start
            base = plan.target.source.open()
            material = Material(
                base, plan.aux_layers, data_loader, plan.draft_vocab_size, plan.seed
            )
            heads = method.start(material)
        export.write_heads(self._workspace.start, heads, plan.method, plan.target)

    def _open_trainer(self) -> Trainer:
        if self._trainer is None:
            plan = self._plan
            student = Student(_heads_in(self._workspace.start), plan.target, plan.device)
            self._trainer = Trainer(student, plan.rate, plan.seed)
            self._trainer.restore(self._saved_weights)
            self._saved_weights = {}
        return self._trainer

    def _report(self, student: Student, losses: list[float]) -> None:
        agreement = self._agreement(student, self._held_out()[:_HELD_OUT_A_REPORT])
        logger.info(
            "%s Step %d: loss %.3f, held-out agreement by position %s.",
            self._time(),
            self._progress.steps,
            sum(losses) / max(1, len(losses)),
            _percentages(agreement),
        )

    def _evaluate(self, student: Student) -> list[str]:
        plan, progress, options = self._plan, self._progress, self._plan.options

        def seconds_left() -> float:
            return float("inf") if options.steps else options.seconds - self._clock() - 2

        held_out, enough = self._held_out(), 0.7 * seconds_left()
        agreement = self._agreement(student, held_out, lambda: seconds_left() < enough)
        results = [
            f"Learnt from {progress.tokens:,} tokens in {progress.steps:,} steps.",
            f"Held-out agreement by position: {_percentages(agreement)}.",
        ]
        prompts = [t.tokens[: t.answer_start].tolist() for t in map(self._features.load, held_out)]
        results += try_out(
            plan.target.config, self._workspace.finished, student.depth, prompts, seconds_left
        )
        if 0 < len(plan.scripts.given) < progress.first_index:
            results.append(
                f"There was too little data for the run: after {ANSWERS_A_ROW} answers to each "
                "row, the model wrote its own prompts."
            )
        is_short = progress.tokens < _FEW_TOKENS * student.base.hidden_size and not plan.init
        if is_short or agreement[0] < _POOR_AGREEMENT:
            results.append("That is too little training for a good drafter; give it a longer run.")
        return results

    def _agreement(
        self, student: Student, indices: list[int], is_late: Callable[[], bool] = lambda: False
    ) -> list[float]:
        """The share of greedy chains that are right up to each position."""
        right, tried = [0] * student.depth, [0] * student.depth
        for index in indices:
            hits = student.hits(TrainingBatch([self._features.load(index)], student.device))
            for depth, own in enumerate(hits):
                right[depth] += int(own.sum())
                tried[depth] += len(own)
            if is_late():
                break
        return [part / max(1, whole) for part, whole in zip(right, tried, strict=True)]

    def _held_out(self) -> list[int]:
        return [index for index in self._plan.scripts.held_out if index in self._features]

    def _learnt_from(self) -> list[int]:
        return [i for i in self._features.indices() if i not in self._plan.scripts.held_out]

    def _save(self, trainer: Trainer | None = None) -> None:
        self._progress.seconds = self._clock()
        self._workspace.save(self._progress, trainer.state() if trainer else None)

    def _time(self) -> str:
        options = self._plan.options
        return f"[{_span(self._clock())}{'' if options.steps else ' of ' + _span(options.seconds)}]"


def _heads_in(folder: Path) -> HeadsCheckpoint:
    checkpoint = find_heads(Repository(str(folder)))
    assert checkpoint
    return checkpoint


def _span(seconds: float) -> str:
    return f"{int(seconds) // 60}:{int(seconds) % 60:02}"


def _percentages(shares: list[float]) -> str:
    return " ".join(f"{share:.0%}" for share in shares)
