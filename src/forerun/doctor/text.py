"""The doctor's report, for people."""

import textwrap
from collections.abc import Iterator

from forerun.doctor.findings import DrafterReport, Findings, Machine
from forerun.utils.log import printable

_WIDTH = 100
_VERDICTS = {"pays": "pays", "does_not_pay": "works, but does not pay here", "broken": "BROKEN"}


def as_text(findings: Findings) -> str:
    lines = [f"Model: {findings.model} ({findings.weights})"]
    lines += [_item("note", note) for note in findings.notes]
    if findings.machine:
        lines += _machine(findings.machine)
    for report in findings.drafters:
        lines += ["", *_drafter(report, findings.temperature)]
    lines += [
        "",
        f"Expect {findings.expected_speedup:.2f}x the speed of plain decoding on such prompts, "
        "greedy and one at a time, from:",
        f"  {findings.command}",
    ]
    return printable("\n".join(lines))


def _item(label: str, text: str) -> str:
    start = f"  {label + ':':12}"
    return textwrap.fill(
        text,
        _WIDTH,
        initial_indent=start,
        subsequent_indent=" " * len(start),
        break_long_words=False,
        break_on_hyphens=False,
    )


def _machine(machine: Machine) -> Iterator[str]:
    one_row = machine.pass_ms[1]
    extra = (f"{rows} rows {ms / one_row:.2f}x" for rows, ms in machine.pass_ms.items() if rows > 1)
    yield f"Machine: {machine.processor}"
    yield _item("backend", machine.backend)
    yield _item("bandwidth", f"{machine.bandwidth_gb_per_s:.1f} GB/s")
    yield _item("a pass", ", ".join([f"1 row {one_row:.1f} ms", *extra]))


def _drafter(report: DrafterReport, temperature: float) -> Iterator[str]:
    length = f", in chains of {report.draft_length}" if report.draft_length else ""
    yield f"{report.name}{length}: {_VERDICTS[report.status]}"
    if report.description:
        yield _item("what", report.description)
    for label, text in report.fit.items():
        yield _item(label, text)
    for warning in report.warnings:
        yield _item("warning", warning)
    if report.agreement:
        yield f"  {'agreement:':12}{'':19}{'greedy':16}at temperature {temperature}"
        yield f"{'':14}position  samples  top-1  top-5    exact  rejection  typical"
    for row in report.agreement:
        yield (
            f"{row.position:22}{row.samples:9}{row.top_1:7.0%}{row.top_5:7.0%}{row.exact:9.0%}"
            f"{row.rejection_sampler:11.0%}{row.typical_acceptance_sampler:9.0%}"
        )
    for name, shares in report.accepted.items():
        by_position = " ".join(f"{share:.0%}" for share in shares[:8])
        yield _item(name, f"{by_position} accepted, by position")
    if speed := report.speed:
        low, high = speed.speedup_range
        if cost := report.ms_per_draft_token:
            share = cost / 1000 * speed.plain_tokens_per_s
            yield _item("cost", f"{cost:.2f} ms a draft token, {share:.0%} of a plain step")
        yield _item(
            "speed",
            f"{speed.speedup:.2f}x ({low:.2f} to {high:.2f} by prompt): "
            f"{speed.tokens_per_s:.1f} tokens/s against "
            f"{speed.plain_tokens_per_s:.1f}, {speed.tokens_per_step:.2f} tokens a step, over "
            f"{speed.tokens} tokens of {speed.prompts} prompts, with drafts from "
            f"{', '.join(speed.drafters) or 'no drafter'}",
        )
    if report.cause:
        yield _item("cause", f"[{report.cause.name}] {report.cause.explanation}")
