"""Measures the machine, and one loaded drafter's speed and agreement with the model."""

import logging
import math
from collections.abc import Iterable

from forerun.bench.report import processor_name
from forerun.bench.rows import bench_rows
from forerun.core.cost_model import BatchShape
from forerun.doctor.agreement import Scorecard
from forerun.doctor.causes import Diagnosis
from forerun.doctor.findings import Cause, DrafterReport, Machine
from forerun.doctor.fit import describe
from forerun.doctor.log_capture import captured_log
from forerun.doctor.probe import EngineProbe, Stopwatch, Transcript
from forerun.doctor.replay import replay
from forerun.engine.engine import Engine
from forerun.errors import ForerunError
from forerun.prompt_files import PromptRecord
from forerun.speculation.drafters.autoregressive import (
    AnyAutoregressiveDrafter,
    AutoregressiveDrafter,
)

_ROW_COUNTS = (1, 2, 4, 8, 16)
_POSITIONS = 4  # of a drafter that sets no limit itself
# Replay may take this share of the time of plain decoding. A costly drafter skips some roots.
_REPLAY_SHARE = 0.1
_LEAST_GAIN = 1.02


def measure_machine(engine: Engine) -> Machine:
    """The memory bandwidth, and the time of a pass by its rows."""
    counts = [count for count in _ROW_COUNTS if count < engine.input_processor.max_model_len]
    curves = bench_rows(engine, counts, context=1, iterations=3).curves
    description = engine.target.backend.description
    return Machine(processor_name(), description, curves["bandwidth"] / 1e9, curves["pass_ms"])


def measure_drafter(
    engine: Engine,
    report: DrafterReport,
    timed: Iterable[PromptRecord],
    records: list[PromptRecord],
    answer_tokens: int,
) -> None:
    """Fills in the report from answers to `timed`. The search for a cause may use any record."""
    drafter = next(
        (d for d in engine.drafters if isinstance(d, AutoregressiveDrafter)),
        None,
    )
    subject = describe(engine, drafter)
    report.description, report.fit = subject.description, subject.fit
    network = subject.network
    probe = EngineProbe(engine, network.aux_layers if network else ())
    watch, scorecard = Stopwatch(), Scorecard(engine)
    transcripts: list[Transcript] = []
    depth = (network and network.depth) or _POSITIONS

    # The engine's own warnings about the drafter would only say to run the doctor.
    with captured_log(logging.ERROR) as errors:
        for record in timed:
            transcripts.append(probe.run(record, answer_tokens, watch))
            if errors:
                report.cause = Cause("failed", errors[0])
                return
            if drafter:
                stride = _stride(engine, drafter, depth)
                guesses = replay(engine, drafter, transcripts[-1], depth, stride)
                scorecard.add(transcripts[-1], guesses)
        _fill_in(report, engine, drafter, watch, scorecard)
        if drafter and report.agreement and not subject.is_built_in:
            diagnosis = Diagnosis(probe, drafter, subject, transcripts, records)
            report.cause = diagnosis.find_cause(report.agreement)
        if report.cause:
            report.status = "broken"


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


def _stride(engine: Engine, drafter: AnyAutoregressiveDrafter, depth: int) -> int:
    """The distance between the roots that replay drafts from."""
    if drafter.reads_states:
        return 1
    plain_step = engine.stats().speculation.plain_step_seconds
    stride = math.ceil(depth * drafter.costs.seconds(BatchShape(1)) / (_REPLAY_SHARE * plain_step))
    return min(max(stride, 1), depth)
