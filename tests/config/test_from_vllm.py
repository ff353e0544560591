"""The tables of docs/from-vllm.md are true."""

import re
from pathlib import Path

import pytest

from forerun.config.spellings import engine_config
from forerun.errors import OptionError

PAGE = (Path(__file__).parents[2] / "docs/from-vllm.md").read_text()


def examples(heading):
    """The keyword arguments in each row of that section's table."""
    section = PAGE.split(f"## {heading}\n")[1].split("\n## ")[0]
    rows = [re.findall(r"`(\w+=.*?)`", row) for row in re.findall(r"^\|.*", section, re.MULTILINE)]
    assert len(rows) > 2 and all(rows[2:])
    return rows[2:]


def config_of(arguments):
    return engine_config(eval(f"dict(model='M', {arguments})"))


@pytest.mark.parametrize(("given", "meant"), examples("Spellings"))
def test_spellings(given, meant):
    assert config_of(given) == config_of(meant) != config_of("")


@pytest.mark.parametrize("given", [given for row in examples("What is refused") for given in row])
def test_refusals(given):
    with pytest.raises(OptionError, match=f"{given.partition('=')[0]}|'xpress' is not supported"):
        config_of(given)
