"""A benchmark's result."""

import json
import platform
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from forerun.engine.engine import Engine
from forerun.utils.log import printable


@dataclass
class Report:
    """A table for the terminal, with all that its JSON file and plot need."""

    setup: dict[str, Any]
    rows: list[dict[str, Any]]  # all with the same keys, which head the columns
    notes: list[str] = field(default_factory=list)
    # For the JSON file and the plot: "pass_ms" by row count, "acceptance" by drafter and position.
    curves: dict[str, Any] = field(default_factory=dict)
    # Under vLLM's keys, which stand at the top level of the JSON file.
    results: dict[str, Any] = field(default_factory=dict)

    def print(self) -> None:
        console = Console(highlight=False)
        if not console.is_terminal:
            console.width = 200
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
        for key, value in self.rows[0].items():
            justify: Any = "left" if isinstance(value, str) else "right"
            table.add_column(key.replace("_", " "), justify=justify, overflow="fold")
        for row in self.rows:
            table.add_row(*map(_cell, row.values()))
        console.print(_cell(", ".join(str(value) for value in self.setup.values())))
        console.print(table)
        for note in self.notes:
            console.print(_cell(note), soft_wrap=True)

    def save(self, path: Path) -> None:
        contents = asdict(self)
        path.write_text(json.dumps(contents.pop("results") | contents, indent=1) + "\n")


def _cell(value: Any) -> Text:
    if isinstance(value, float):
        value = f"{value:#.3g}" if 0 < abs(value) < 1 else f"{value:,.2f}"
    return Text(printable("-" if value is None else str(value)))


def spread(measure: str, seconds: list[float]) -> dict[str, Any]:
    """A report's row for many timings of one thing."""
    return {
        "measure": measure,
        "mean_ms": 1000 * float(np.mean(seconds)),
        **{f"p{p}_ms": 1000 * float(np.percentile(seconds, p)) for p in (10, 50, 90, 99)},
        "max_ms": 1000 * max(seconds),
    }


def processor_name() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor() or platform.machine()


def setup_of(engine: Engine) -> dict[str, Any]:
    return {
        "model": engine.config.model,
        "weights": engine.target.weight_format,
        "backend": engine.target.backend.description,
        "processor": processor_name(),
    }
