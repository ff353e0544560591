"""The doctor's report, as plain data. `--json` prints exactly this."""

from dataclasses import dataclass, field
from typing import Literal

# Raised whenever a key changes its meaning or goes away.
FORMAT_VERSION = 1

Status = Literal["pays", "does_not_pay", "broken"]
CauseName = Literal[
    "refused",
    "failed",
    "untrained",
    "shifted",
    "before_final_norm",
    "other_layers",
    "vocabulary_map",
    "chat_template",
    "other_weights",
]


@dataclass(frozen=True)
class Cause:
    """Why a drafter is broken, and what to do about it."""

    name: CauseName
    explanation: str


@dataclass(frozen=True)
class Machine:
    """What a pass of the model costs here."""

    processor: str
    backend: str  # with the instruction set and the threads
    bandwidth_gb_per_s: float
    pass_ms: dict[int, float]  # the model's, by row count


@dataclass(frozen=True)
class Agreement:
    """How often a drafter agrees with the model at one position, given the right tokens before."""

    position: int  # from 1
    samples: int
    top_1: float  # greedy, where all rules are alike
    top_5: float
    # The share accepted under each rule at the report's temperature.
    exact: float
    rejection_sampler: float
    typical_acceptance_sampler: float


@dataclass(frozen=True)
class Speed:
    """Decoding speed: greedy, one request at a time, with every drafter that is on."""

    drafters: list[str]  # those whose guesses were verified
    prompts: int
    tokens: int
    plain_tokens_per_s: float
    tokens_per_s: float
    speedup: float
    speedup_range: tuple[float, float]  # from the worst prompt to the best
    tokens_per_step: float


@dataclass
class DrafterReport:
    """The results for one drafter at one draft length."""

    name: str
    draft_length: int | None  # None is automatic
    command: str
    status: Status = "broken"
    description: str = ""
    fit: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    agreement: list[Agreement] = field(default_factory=list)  # of a drafter with a network
    # For drafters without one: the share of verified drafts that was accepted, by position.
    accepted: dict[str, list[float]] = field(default_factory=dict)
    ms_per_draft_token: float | None = None
    speed: Speed | None = None
    cause: Cause | None = None


@dataclass
class Findings:
    """The whole report."""

    forerun: str  # its version
    model: str
    weights: str
    temperature: float  # of the acceptance rules' figures
    notes: list[str] = field(default_factory=list)
    machine: Machine | None = None
    drafters: list[DrafterReport] = field(default_factory=list)  # the best first
    expected_speedup: float = 1.0
    command: str = ""
    format_version: int = FORMAT_VERSION
