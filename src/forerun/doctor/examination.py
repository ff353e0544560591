"""Examines each drafter in an engine of its own, loaded as `serve` would load it."""

import dataclasses
import gc
import logging
import time
from collections.abc import Callable, Iterator, Sequence

from forerun import __version__
from forerun.config.engine import EngineConfig
from forerun.config.fields import options_of
from forerun.doctor.agreement import TEMPERATURE
from forerun.doctor.candidates import Candidate, choose_candidates
from forerun.doctor.findings import Cause, CauseName, DrafterReport, Findings, Machine
from forerun.doctor.log_capture import captured_log
from forerun.doctor.measurement import measure_drafter, measure_machine
from forerun.engine.loader import load_engine, open_target
from forerun.errors import ForerunError
from forerun.models.heads.heads_reader import VocabularyMapError
from forerun.prompt_files import PromptRecord
from forerun.sampling.params import SamplingParams
from forerun.speculation.drafters.known import known_drafter
from forerun.utils.progress import progress_bar

# Prompts differ more than the parts of one answer do, so many short answers forecast best.
_ANSWER_TOKENS = 48
_SHORT_ANSWER_TOKENS = 32  # when many drafters share the time
_LEAST_PROMPTS = 2


class Doctor:
    """Compares drafters on the same prompts. `command_for` gives a config's `serve` command."""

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
        """Tries and ranks the configs, which differ only in their drafter."""
        # A fault of the model itself ends the examination here.
        target = open_target(configs[0])
        target.source.open()
        given = [target.config, *configs[1:]]
        baseline, candidates = choose_candidates(target, given)

        findings = Findings(__version__, target.source.name, target.weight_format, TEMPERATURE)
        if given[0].num_speculative_tokens == 0:
            findings.notes.append(
                "num_speculative_tokens is 0, which turns speculation off; it is unset below."
            )
        known = known_drafter(target.source)
        if known and all(candidate.name != known.name for candidate in candidates):
            findings.notes.append(
                f"{known.name} may be faster ({known.reason}). `--speculative-model auto` "
                "downloads and examines it."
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

    def _report(self, candidate: Candidate, must_load: bool) -> DrafterReport:
        name, config, _ = candidate
        report = DrafterReport(name, config.num_speculative_tokens, self._command_for(config))
        gc.collect()  # the last engine's weights must go before this one's are sized
        with captured_log(logging.WARNING) as report.warnings:
            try:
                alone = dataclasses.replace(config, data_parallel_size=1, prefix_cache_dir=None)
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
            engine.tokenizer.chat_template.source = self._chat_template
        for record in self._records:
            record.request(engine.input_processor, {})
        self._machine = self._machine or measure_machine(engine)
        timed = self._records_in_time(name)
        measure_drafter(engine, report, timed, self._records, self._answer_tokens)
        return report

    def _records_in_time(self, name: str) -> Iterator[PromptRecord]:
        """As many records as fit the time, or as the first drafter was given."""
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


def _without_options(record: PromptRecord) -> PromptRecord:
    """The record without sampling options: every answer is greedy, and of one length."""
    options = options_of(SamplingParams)
    kept = {key: value for key, value in record.fields.items() if key not in options}
    return PromptRecord(record.place, kept)


def _rank(report: DrafterReport) -> tuple[int, float]:
    order = ("pays", "does_not_pay", "broken")
    return order.index(report.status), -(report.speed.speedup if report.speed else 0.0)
