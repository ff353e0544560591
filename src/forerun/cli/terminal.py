"""Streams answers to standard output, and sums them up on standard error."""

import math
import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from forerun.engine.engine import Engine
from forerun.engine.request import Request
from forerun.outputs import CompletionOutput, RequestOutput, drafted_runs
from forerun.utils.log import printable

# ANSI colours: green, cyan, magenta, yellow, blue, red.
_COLOURS = (32, 36, 35, 33, 34, 31)


def command_defaults(engine: Engine) -> dict[str, Any]:
    """The default sampling options of `generate` and `chat`.

    Commands run to the end of the answer, and sample only if the model's makers say to.
    """
    defaults = {"max_tokens": None} | engine.input_processor.model_defaults()
    if not engine.input_processor.generation_config.get("do_sample"):
        defaults["temperature"] = 0.0
    return defaults


class AnswerPrinter:
    """Prints an answer as it is made, with each drafter's text in its own colour if asked."""

    def __init__(self, engine: Engine, shows_drafts: bool) -> None:
        self._engine = engine
        names = list(engine.stats().speculation.drafters) if shows_drafts else []
        self._colours = {name: _COLOURS[i % len(_COLOURS)] for i, name in enumerate(names)}

    def stream(
        self, request: Request, stopped: Callable[[], bool] = lambda: False
    ) -> RequestOutput:
        """Runs a request and prints its answers.

        The first choice streams; any others follow when they are whole.
        """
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
        try:
            for text, drafter in drafted_runs(answer, start):
                sys.stdout.write(self._painted(text, drafter))
            sys.stdout.flush()
        except OSError as error:
            error.filename = "standard output"
            raise

    def _painted(self, text: str, drafter: str | None) -> str:
        colour = self._colours.get(drafter or "")
        return f"\x1b[{colour}m{printable(text)}\x1b[0m" if colour else printable(text)


@dataclass
class Summary:
    """Running totals over any number of answers."""

    answers: int = 0
    tokens: int = 0
    steps: int = 0
    drafted: int = 0
    accepted: int = 0
    # Seconds since the epoch.
    first_arrival: float = math.inf
    first_token: float = math.inf
    last_token: float = 0.0

    def add(self, output: RequestOutput) -> None:
        for answer in output.outputs:
            if answer.token_ids:
                self.answers += 1
                self.tokens += len(answer.token_ids)
                # Each step ends with the target's own token, unless the answer ends on a draft.
                self.steps += answer.token_drafters[1:-1].count(None) + 1
                self.drafted += answer.spec_decode_metrics.num_draft_tokens
                self.accepted += answer.spec_decode_metrics.num_accepted_draft_tokens
        moments = output.metrics
        self.first_arrival = min(self.first_arrival, moments.arrival_time)
        self.first_token = min(self.first_token, moments.first_token_time or math.inf)
        self.last_token = max(self.last_token, moments.last_token_time or 0)

    def print(self, engine: Engine) -> None:
        if not self.answers:
            return
        waited, seconds = self.first_token - self.first_arrival, self.last_token - self.first_token
        decoded = self.tokens - self.answers
        parts = [f"{self.tokens} tokens", f"first after {waited:.2f} s"]
        if decoded and seconds > 0:
            parts += [
                f"{decoded / seconds:.1f} tokens/s",
                f"{decoded / self.steps:.2f} tokens/step",
            ]
        stats = engine.stats().speculation
        if self.drafted:
            counts = f"{self.accepted} of {self.drafted} draft tokens"
            parts.append(f"acceptance rate {self.accepted / self.drafted:.1%} ({counts})")
            parts.append(f"estimated speed-up {stats.speedup:.2f}x")
        else:
            parts.append("no drafts")
        lines = [", ".join(parts), *(f"  {line}" for line in stats.describe_drafters())]
        print(printable("\n".join(lines)), file=sys.stderr)


def print_summary(engine: Engine, outputs: list[RequestOutput]) -> None:
    summary = Summary()
    for output in outputs:
        summary.add(output)
    summary.print(engine)
