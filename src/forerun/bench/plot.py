"""Draws a report: the cost of rows, the speed-up by category and acceptance by position."""

from pathlib import Path
from typing import Any

from forerun.bench.report import Report
from forerun.errors import ForerunError
from forerun.utils.extras import require_extra
from forerun.utils.textfiles import check_writable

_FORMATS = (".png", ".svg", ".pdf")
_POSITIONS_SHOWN = 8


def check_plot(path: Path) -> None:
    require_extra("plot", "--plot")
    if path.suffix.lower() not in _FORMATS:
        raise ForerunError(f"The name of the plot {path} must end in {', '.join(_FORMATS)}.")
    check_writable(path)


def save_plot(report: Report, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    panels = [_draw_costs]
    if "acceptance" in report.curves:
        panels += [_draw_speedups, _draw_acceptance]
    # Names come from the user's files, and a dollar sign in one is no formula.
    with matplotlib.rc_context({"text.parse_math": False, "axes.spines.top": False}):
        figure = Figure(figsize=(max(7, 4.4 * len(panels)), 3.8), dpi=110, layout="constrained")
        figure.suptitle(", ".join(map(str, report.setup.values())), fontsize=9, wrap=True)
        for draw, axes in zip(
            panels, figure.subplots(1, len(panels), squeeze=False)[0], strict=True
        ):
            axes.spines["right"].set_visible(False)
            draw(axes, report)
        figure.savefig(path)


def _draw_costs(axes: Any, report: Report) -> None:
    costs = report.curves["pass_ms"]
    axes.plot(list(costs), list(costs.values()), marker="o")
    axes.set(title="Cost of a pass", xlabel="rows", ylabel="ms", ylim=(0, None))
    axes.locator_params(axis="x", integer=True)


def _draw_speedups(axes: Any, report: Report) -> None:
    several = len({row["draft"] for row in report.rows}) > 1
    rows = [
        row for row in report.rows if row["speedup"] and (row["category"] == "all" or not several)
    ]
    labels = [f"draft {row['draft']}" if several else row["category"] for row in rows]
    if "drafter" in report.rows[0]:
        labels = [f"{row['drafter'][-30:]}, draft {row['draft']}" for row in rows]
    bars = axes.barh(range(len(rows)), [row["speedup"] for row in rows], tick_label=labels or None)
    axes.bar_label(bars, fmt="%.2f", padding=2)
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.set(title="Speed-up", xlabel="times plain decoding")


def _draw_acceptance(axes: Any, report: Report) -> None:
    for name, rates in report.curves["acceptance"].items():
        shown = rates[:_POSITIONS_SHOWN]
        axes.plot(range(1, len(shown) + 1), shown, marker="o", label=name)
    axes.set(title="Acceptance", xlabel="position in the draft", ylim=(0, 1.02))
    axes.locator_params(axis="x", integer=True)
    if report.curves["acceptance"]:
        axes.legend(frameon=False)
