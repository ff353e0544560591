"""What an answer consists of, in the order in which the model wrote it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeAlias


@dataclass(frozen=True)
class ReasoningDelta:
    """More of the answer's reasoning."""

    text: str


@dataclass(frozen=True)
class TextDelta:
    """More of the answer's content."""

    text: str


@dataclass(frozen=True)
class CallStart:
    """The start of a tool call, whose arguments follow as `ArgumentsDelta` events."""

    index: int  # among the answer's calls
    id: str = field(compare=False)
    name: str


@dataclass(frozen=True)
class ArgumentsDelta:
    """More of the JSON text of the latest call's arguments."""

    index: int
    text: str


@dataclass(frozen=True)
class Finish:
    """The answer's last event, with its finish reason."""

    reason: str  # "stop", "length", "tool_calls" or "abort"
    stop: int | str | None = None  # the stop token or string


Event: TypeAlias = ReasoningDelta | TextDelta | CallStart | ArgumentsDelta | Finish


@dataclass
class ToolCall:
    """A tool call that the model made. `arguments` is JSON text."""

    id: str = field(compare=False)
    name: str
    arguments: str = ""


@dataclass
class Answer:
    """A whole answer, accumulated from its events by `fold`."""

    reasoning: str = ""
    text: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    finish: Finish | None = None


def fold(events: Iterable[Event]) -> Answer:
    answer = Answer()
    for event in events:
        match event:
            case ReasoningDelta(text):
                answer.reasoning += text
            case TextDelta(text):
                answer.text += text
            case CallStart(_, id, name):
                answer.calls.append(ToolCall(id, name))
            case ArgumentsDelta(index, text):
                answer.calls[index].arguments += text
            case Finish():
                answer.finish = event
    return answer
