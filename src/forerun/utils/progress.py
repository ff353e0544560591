"""Progress bars on standard error. They show only on a terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from forerun.utils.log import printable


@contextmanager
def progress_bar(title: str, total: float, shown: bool = True) -> Iterator[Callable[[float], None]]:
    """Yields a function that advances the bar."""
    console = Console(stderr=True)
    if not (shown and console.is_terminal):
        yield lambda amount: None
        return
    with Progress(console=console, transient=True, redirect_stdout=False) as progress:
        task = progress.add_task(escape(printable(title)), total=total)
        yield lambda amount: progress.advance(task, amount)
