"""Streams answers to standard output, and sums them up on standard error."""

import sys
from collections.abc import Callable
from contextlib import closing
from typing import Any

from forerun.engine.engine import Engine
from forerun.engine.request import Request
from forerun.outputs import CompletionOutput, RequestOutput, drafted_runs
from forerun.utils.log import printable

# ANSI colours: green, cyan, magenta, yellow, blue, red.
_COLOURS = (32, 36, 35, 33, 34, 31)


def command_defaults(engine: Engine) -> dict[str, Any]:
    """Commands run to the end of the answer, and sample only if the model's makers say to."""
    defaults = engine.input_processor.model_defaults() | {"max_tokens": None}
    if not engine.input_processor.generation_config.get("do_sample"):
        defaults["temperature"] = 0.0
    return defaults


class AnswerPrinter:
    def __init__(self, engine: Engine, shows_drafts: bool) -> None:
        self._engine = engine
        drafter_set = engine.speculator.drafter_set
        drafters = dict.fromkeys(drafter_set.chosen + drafter_set.all()) if shows_drafts else {}
        names = [drafter.name for drafter in drafters]
        self._colours = {name: _COLOURS[i % len(_COLOURS)] for i, name in enumerate(names)}

    def stream(
        self, request: Request, stopped: Callable[[], bool] = lambda: False
    ) -> RequestOutput:
        """The first choice streams; any others follow when they are whole."""
        printed = 0
        with closing(self._engine.run([request])) as updates:
            for _ in updates:
                for answer in request.output().outputs[:1]:
                    self._print(answer, printed)
                    printed = len(answer.text)
                if stopped():
                    break
        output = request.output()
        for answer in output.outputs[1:]:
            print(f"\n\n--- answer {answer.index + 1} ---")
            self._print(answer, 0)
        print(flush=True)
        if self._colours:
            legend = ", ".join(self._painted(name, name) for name in self._colours)
            print(f"Drafted by {legend}; plain text is the model's own.", file=sys.stderr)
        return output

    def _print(self, answer: CompletionOutput, start: int) -> None:
        for text, drafter in drafted_runs(answer, start):
            sys.stdout.write(self._painted(text, drafter))
        sys.stdout.flush()

    def _painted(self, text: str, drafter: str | None) -> str:
        colour = self._colours.get(drafter or "")
        return f"\x1b[{colour}m{printable(text)}\x1b[0m" if colour else printable(text)


def print_summary(engine: Engine, outputs: list[RequestOutput]) -> None:
    answers = [answer for output in outputs for answer in output.outputs if answer.token_ids]
    if not answers:
        return
    tokens = sum(len(answer.token_ids) for answer in answers)
    moments = [output.metrics for output in outputs if output.metrics.first_token_time]
    first = min(metrics.first_token_time or 0 for metrics in moments)
    seconds = max(metrics.last_token_time or 0 for metrics in moments) - first
    waited = first - min(metrics.arrival_time for metrics in moments)
    drafted = sum(answer.spec_decode_metrics.num_draft_tokens for answer in answers)
    accepted = sum(answer.spec_decode_metrics.num_accepted_draft_tokens for answer in answers)
    # Each step ends with one token of the target's own, unless the answer ended on a draft.
    steps = sum(answer.token_drafters[1:-1].count(None) + 1 for answer in answers)
    decoded = tokens - len(answers)

    parts = [f"{tokens} tokens", f"first after {waited:.2f} s"]
    if decoded and seconds > 0:
        parts += [f"{decoded / seconds:.1f} tokens/s", f"{decoded / steps:.2f} tokens/step"]
    rate = f"{accepted / drafted:.1%} ({accepted} of {drafted} draft tokens)" if drafted else None
    parts.append(f"acceptance rate {rate}" if rate else "no drafts")
    stats = engine.stats().speculation
    if drafted:
        parts.append(f"estimated speed-up {stats.speedup:.2f}x")
    lines = [", ".join(parts), *(f"  {line}" for line in stats.describe_drafters())]
    print(printable("\n".join(lines)), file=sys.stderr)
