"""Examines each drafter in an engine of its own, loaded as `serve` would load it."""

import dataclasses
import gc
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from forerun import __version__
from forerun.bench.report import processor_name
from forerun.bench.rows import bench_rows
from forerun.checkpoints.heads import is_full_medusa
from forerun.config.engine import EngineConfig
from forerun.config.fields import options_of
from forerun.core.cost_model import BatchShape
from forerun.doctor.agreement import TEMPERATURE, Scorecard
from forerun.doctor.causes import Diagnosis
from forerun.doctor.findings import Cause, CauseName, DrafterReport, Findings, Machine
from forerun.doctor.fit import describe
from forerun.doctor.probe import EngineProbe, Stopwatch, Transcript
from forerun.doctor.replay import replay
from forerun.engine.engine import Engine
from forerun.engine.loader import load_engine, open_target
from forerun.errors import ForerunError
from forerun.models.heads.heads_reader import VocabularyMapError
from forerun.prompt_files import PromptRecord
from forerun.sampling.params import SamplingParams
from forerun.speculation.drafters.autoregressive import (
    AnyAutoregressiveDrafter,
    AutoregressiveDrafter,
)
from forerun.speculation.drafters.heads.base import HeadsDrafter
from forerun.utils.log import logger
from forerun.utils.progress import progress_bar

_ROW_COUNTS = (1, 2, 4, 8, 16)
_POSITIONS = 4  # of a drafter that sets no limit itself
# Prompts differ more than the parts of one answer do, so many short answers forecast best.
_ANSWER_TOKENS = 48
_SHORT_ANSWER_TOKENS = 32  # when many drafters share the time
_LEAST_PROMPTS = 2
# Replay may take this share of the time of plain decoding. A costly drafter skips some roots.
_REPLAY_SHARE = 0.1
_LEAST_GAIN = 1.02


class _Candidate(NamedTuple):
    name: str
    config: EngineConfig
    is_optional: bool = False


class Doctor:
    """`command_for` gives the command line that serves with a config."""

    def __init__(
        self,
        records: list[PromptRecord],
        seconds: float,
        chat_template: str | None,
        command_for: Callable[[EngineConfig], str],
    ) -> None:
        self._records = list(map(_without_options, records))
        self._seconds = seconds
        self._chat_template = chat_template
        self._command_for = command_for
        self._answer_tokens = _ANSWER_TOKENS
        self._prompts: int | None = None  # the first drafter's time sets it for all
        self._machine: Machine | None = None

    def examine(self, configs: Sequence[EngineConfig]) -> Findings:
        """The configs differ only in their drafter."""
        # A fault of the model itself ends the examination here.
        target = open_target(configs[0])
        target.source.open()
        given = [target.config, *configs[1:]]
        has_own_heads = is_full_medusa(target.source.repository.json("config.json"))
        baseline = _Candidate("default drafters", _with_default_drafters(given[0], has_own_heads))
        unnamed = "the model's own heads" if has_own_heads else "the options as given"
        candidates = [
            baseline if config == baseline.config else _Candidate(name or unnamed, config)
            for name, config in ((c.speculative_model, c) for c in _lengths_to_try(given))
        ]
        if not (given[0].speculative_model or has_own_heads):
            candidates += [] if baseline in candidates else [baseline]
            for name in ["[self]", "[layerskip]"]:
                config = dataclasses.replace(baseline.config, speculative_model=name)
                candidates.append(_Candidate(name, config, is_optional=True))

        findings = Findings(__version__, target.source.name, target.weight_format, TEMPERATURE)
        if given[0].num_speculative_tokens == 0:
            findings.notes.append(
                "num_speculative_tokens is 0, which turns speculation off; it is unset below."
            )
        self._seconds /= len(candidates)
        if len(candidates) > 2:
            self._answer_tokens = _SHORT_ANSWER_TOKENS
        fallback = None
        for candidate in candidates:
            report = self._report(candidate, must_load=candidate is baseline)
            if candidate.is_optional and report.cause:  # nobody asked for it, so nothing is broken
                findings.notes.append(f"{report.name} is left out. {report.cause.explanation}")
            else:
                findings.drafters.append(report)
            fallback = report if candidate is baseline else fallback

        paying = [report for report in findings.drafters if report.status == "pays"]
        if not paying and not fallback:
            self._prompts = min(self._prompts or _LEAST_PROMPTS, 2 * _LEAST_PROMPTS)
            fallback = self._report(baseline, must_load=True)
            findings.drafters.append(fallback)
        findings.drafters.sort(key=_rank)
        best = findings.drafters[0] if paying else fallback
        assert best is not None
        findings.machine = self._machine
        findings.command = best.command
        findings.expected_speedup = best.speed.speedup if best.speed else 1.0
        return findings

    def _report(self, candidate: _Candidate, must_load: bool) -> DrafterReport:
        name, config, _ = candidate
        report = DrafterReport(name, config.num_speculative_tokens, self._command_for(config))
        gc.collect()  # the last engine's weights must go before this one's are sized
        with _collected(logging.WARNING) as report.warnings:
            try:
                alone = dataclasses.replace(config, data_parallel_size=1)
                engine = load_engine(
                    dataclasses.replace(alone, disable_log_stats=True, enable_prefix_caching=True)
                )
            except ForerunError as error:
                if must_load:
                    raise
                is_map = isinstance(error, VocabularyMapError)
                cause: CauseName = "vocabulary_map" if is_map else "refused"
                report.cause = Cause(cause, str(error))
                return report
        if self._chat_template:
            engine.input_processor.tokenizer.chat_template.source = self._chat_template
        for record in self._records:
            record.request(engine.input_processor, {})
        self._machine = self._machine or _measure_machine(engine)
        self._try_out(engine, report)
        return report

    def _try_out(self, engine: Engine, report: DrafterReport) -> None:
        drafter_set = engine.speculator.drafter_set
        drafter = next(
            (d for d in drafter_set.chosen if isinstance(d, AutoregressiveDrafter)), None
        )
        subject = describe(engine, drafter)
        report.description, report.fit = subject.description, subject.fit
        network = drafter.network if isinstance(drafter, HeadsDrafter) else None
        trial = EngineProbe(engine, network.aux_layers if network else ())
        watch, scorecard = Stopwatch(), Scorecard(engine)
        transcripts: list[Transcript] = []
        depth = (network and network.depth) or _POSITIONS

        # The engine's own warnings about the drafter would only say to run the doctor.
        with _collected(logging.ERROR) as errors:
            for record in self._records_in_time(report.name):
                transcripts.append(trial.run(record, self._answer_tokens, watch))
                if errors:
                    report.cause = Cause("failed", errors[0])
                    return
                if drafter:
                    stride = _stride(engine, drafter, depth)
                    guesses = replay(engine, drafter, transcripts[-1], depth, stride)
                    scorecard.add(transcripts[-1], guesses)
            _fill_in(report, engine, drafter, watch, scorecard)
            if drafter and report.agreement and not subject.is_built_in:
                diagnosis = Diagnosis(trial, drafter, subject, transcripts, self._records)
                report.cause = diagnosis.find_cause(report.agreement[0])
            if report.cause:
                report.status = "broken"

    def _records_in_time(self, name: str) -> Iterator[PromptRecord]:
        started, count = time.perf_counter(), 0
        with progress_bar(f"Trying {name}", self._seconds) as advance:
            for count, record in enumerate(self._records[: self._prompts], 1):
                before = time.perf_counter()
                yield record
                now = time.perf_counter()
                advance(now - before)
                next_fits = (now - started) * (count + 1) / count <= self._seconds
                if self._prompts is None and count >= _LEAST_PROMPTS and not next_fits:
                    break
        self._prompts = count


def _fill_in(
    report: DrafterReport,
    engine: Engine,
    drafter: AnyAutoregressiveDrafter | None,
    watch: Stopwatch,
    scorecard: Scorecard,
) -> None:
    if not watch.tokens:
        raise ForerunError(
            "The model ends every answer at once, which leaves nothing to measure; give other "
            "--prompts."
        )
    stats = engine.stats().speculation.drafters
    verified = {name: own for name, own in stats.items() if own.proposed}
    report.speed = watch.speed(list(verified))
    report.agreement = scorecard.agreement()
    report.ms_per_draft_token = scorecard.ms_per_token()
    if not drafter:
        report.accepted = {name: own.acceptance_by_position() for name, own in verified.items()}
    # The default drafters may be what gains, beside one that only costs.
    contributes = not drafter or stats[drafter.name].net_seconds > 0
    pays = contributes and report.speed.speedup > _LEAST_GAIN
    report.status = "pays" if pays else "does_not_pay"


def _without_options(record: PromptRecord) -> PromptRecord:
    """Every answer is greedy, and of the doctor's length."""
    options = options_of(SamplingParams)
    kept = {key: value for key, value in record.fields.items() if key not in options}
    return PromptRecord(record.place, kept)


def _lengths_to_try(configs: list[EngineConfig]) -> Iterator[EngineConfig]:
    """The length that was given, if any, and then the automatic one."""
    for config in configs:
        if config.num_speculative_tokens:
            yield config
        yield dataclasses.replace(config, num_speculative_tokens=None)


def _with_default_drafters(config: EngineConfig, has_own_heads: bool) -> EngineConfig:
    return dataclasses.replace(
        config,
        default_drafters=True,
        # Lookup is among the default drafters, so naming it only displaces the model's heads.
        speculative_model="[ngram]" if has_own_heads else None,
        num_speculative_tokens=None,
        speculative_model_quantization=None,
        speculative_model_revision=None,
        speculative_method=None,
    )


def _rank(report: DrafterReport) -> tuple[int, float]:
    order = ("pays", "does_not_pay", "broken")
    return order.index(report.status), -(report.speed.speedup if report.speed else 0.0)


def _stride(engine: Engine, drafter: AnyAutoregressiveDrafter, depth: int) -> int:
    if drafter.reads_states:
        return 1
    plain_step = engine.stats().speculation.plain_step_seconds
    stride = math.ceil(depth * drafter.costs.seconds(BatchShape(1)) / (_REPLAY_SHARE * plain_step))
    return min(max(stride, 1), depth)


def _measure_machine(engine: Engine) -> Machine:
    counts = [count for count in _ROW_COUNTS if count < engine.input_processor.max_model_len]
    curves = bench_rows(engine, counts, context=1, iterations=3).curves
    description = engine.runner.backend.description
    return Machine(processor_name(), description, curves["bandwidth"] / 1e9, curves["pass_ms"])


@contextmanager
def _collected(level: int) -> Iterator[list[str]]:
    """Keeps warnings and errors out of the log, and collects those from this level up."""
    messages: list[str] = []

    def collect(record: logging.LogRecord) -> bool:
        if record.levelno >= level:
            messages.append(record.getMessage())
        return record.levelno < logging.WARNING

    logger.addFilter(collect)
    try:
        yield messages
    finally:
        logger.removeFilter(collect)
