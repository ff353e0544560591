"""Progress bars on standard error. They show only on a terminal."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.markup import escape
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from forerun.utils.log import logger, printable

# The time left comes from the pace over this long, since one answer may take minutes.
_PACE_SECONDS = 1800
_LOG_SECONDS = 30


@contextmanager
def progress_bar(
    title: str, total: float, shown: bool = True, done: float = 0, logs: bool = False
) -> Iterator[Callable[[float], None]]:
    """Yields a function that advances the bar. If it `logs`, a log line now and then stands in for
    the bar where there is no terminal."""
    console = Console(stderr=True)
    if not (shown and console.is_terminal):
        yield _log_lines(title, total, done) if shown and logs else lambda amount: None
        return
    with Progress(
        "{task.description}",
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        "left",
        console=console,
        transient=True,
        redirect_stdout=False,
        speed_estimate_period=_PACE_SECONDS,
    ) as progress:
        task = progress.add_task(escape(printable(title)), total=total, completed=int(done))
        progress.advance(task, 0)  # the pace counts from now, and not from the first result
        yield lambda amount: progress.advance(task, amount)


def _log_lines(title: str, total: float, start: float) -> Callable[[float], None]:
    started = logged = time.monotonic()
    done = start

    def advance(amount: float) -> None:
        nonlocal done, logged
        done += amount
        if (now := time.monotonic()) - logged >= _LOG_SECONDS and done > start:
            logged = now
            left = timedelta(seconds=round((now - started) * (total - done) / (done - start)))
            logger.info("%s: %d of %d, %s left.", title, done, total, left)

    return advance
