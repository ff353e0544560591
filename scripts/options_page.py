"""Rewrites the tables of docs/options.md from the options' declarations in the code."""

import re
from pathlib import Path

from forerun.config.chat import ChatConfig
from forerun.config.engine import EngineConfig
from forerun.config.fields import options_of
from forerun.config.server import ServerConfig
from forerun.config.training import TrainingConfig
from forerun.sampling.params import SamplingParams

PAGE = Path(__file__).parents[1] / "docs/options.md"
OWNERS = {
    owner.__name__: owner
    for owner in (EngineConfig, SamplingParams, ChatConfig, ServerConfig, TrainingConfig)
}
_TABLE = re.compile(r"(<!-- scripts/options_page.py: (\w+) -->\n)(?:\|.*\n)*")
_STATED_DEFAULT = re.compile(r" ?\(default: (.*)\)")


def row(name, option, default):
    stated = _STATED_DEFAULT.search(option.help)
    meaning = _STATED_DEFAULT.sub("", option.help)
    if option.choices:
        meaning += ": " * bool(meaning) + ", ".join(f"`{choice}`" for choice in option.choices)
    elif option.high is not None:
        meaning += f" ({option.low:,} to {option.high:,})"
    if isinstance(default, bool):
        shown = "on" if default else "off"
    else:
        shown = stated[1] if stated else "" if default in (None, "") else f"`{default}`"
    cells = (f"`{name}`", shown, meaning)
    return "| " + " | ".join(cell.replace("|", "\\|").replace("<", "&lt;") for cell in cells) + " |"


def table(match):
    owner = OWNERS[match[2]]
    options = options_of(owner)
    inherited = {
        name for base in owner.__bases__ if base is not object for name in options_of(base)
    }
    rows = [row(name, *options[name]) for name in options if name not in inherited]
    return match[1] + "\n".join(["| Option | Default | Meaning |", "|---|---|---|", *rows, ""])


def current_page():
    return _TABLE.sub(table, PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(current_page())
