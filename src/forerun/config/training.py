"""The options of `forerun train`, beside the engine's."""

import re
from dataclasses import dataclass

from forerun.config.fields import check_options, option
from forerun.errors import OptionError

_DEFAULT_BUDGET = "30m"
_SHORTEST_BUDGET = 30  # seconds
_UNITS = {"h": 3600, "m": 60, "s": 1}
_PART = r"(\d{1,9}(?:\.\d+)?) ?([hms])(?:ours?|in|inutes?|ec|econds?)? ?"


@dataclass
class TrainingConfig:
    """The options of a training run, checked."""

    output: str = option(None, str, "the folder for the drafter")
    method: str | None = option(
        None,
        str,
        "the kind of heads (default: eagle3, or that of --init)",
        choices=("eagle3", "medusa", "mlp", "mtp"),
    )
    time_budget: str | None = option(
        None, str, f"for the whole run, such as 8m or 1h30m (default: {_DEFAULT_BUDGET})"
    )
    data: list[str] | None = option(
        None, list, "files of prompts or conversations (default: the model writes its own)"
    )
    init: str | None = option(
        None, str, "continue from these heads or this model's MTP layer; mtp is the model's own"
    )
    force: bool = option(False, bool, "replace a drafter, or an unfinished run of other options")
    max_disk_gb: float = option(
        8.0, float, "the most that the model's states take on disk (default: 8)", low=0, high=10**6
    )
    draft_vocab_size: int | None = option(
        None, int, "the tokens that can be drafted (default: half, from 8,192 to 32,768)", low=2
    )
    learning_rate: float | None = option(
        None, float, "the peak of the schedule (default: by method and size)", low=1e-9, high=1
    )
    conversations: int | None = option(
        None, int, "with --steps, in place of a time budget: write this many", low=8
    )
    steps: int | None = option(None, int, "with --conversations: take this many steps", low=1)

    def __post_init__(self) -> None:
        check_options(self)
        if not self.output:
            raise OptionError("Give --output, the folder for the drafter.")
        if bool(self.steps) != bool(self.conversations) or (self.steps and self.time_budget):
            raise OptionError("Give either --time-budget, or both --conversations and --steps.")
        if self.method == "mtp" and not self.init:
            self.init = "mtp"
        if self.draft_vocab_size and (self.init or self.method == "mlp"):
            whose = "--init keeps its heads' own" if self.init else "mlp has no reduced vocabulary"
            raise OptionError(f"--draft-vocab-size cannot be used: {whose}; leave it out.")
        if self.seconds < _SHORTEST_BUDGET:
            raise OptionError(
                f"A time budget of {self.time_budget} is too short to learn anything; give "
                f"{_SHORTEST_BUDGET}s at the very least, and some minutes for a real model."
            )

    @property
    def seconds(self) -> float:
        text = (self.time_budget or _DEFAULT_BUDGET).strip().lower()
        if not re.fullmatch(f"(?:{_PART})+", text):
            raise OptionError(
                f"--time-budget is {text!r:.40}; give a time with its unit, such as 90s, 8m or 2h."
            )
        return sum(float(number) * _UNITS[unit] for number, unit in re.findall(_PART, text))
