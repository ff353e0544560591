"""Puts a conversation another way wherever its template would drop, move or refuse a part.

Each change is made in place, so that a longer conversation keeps a shorter one's prefix.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import count, groupby, takewhile

from forerun.chat.chat_request import Message, PastCall
from forerun.chat.template_traits import TemplateTraits
from forerun.chat.tools.arguments.literal import JSON
from forerun.chat.tools.arguments.syntax import as_json
from forerun.chat.tools.formats.tool_format import ToolFormat
from forerun.sampling.reasoning import ReasoningFormat

# Stands between results and a user's message, for a template that needs an answer there.
_ACKNOWLEDGEMENT = Message("assistant", ["OK"])


def with_system_text_shown(messages: list[Message], traits: TemplateTraits) -> list[Message]:
    """Many templates show one system message, at the start, and some show none."""
    if "developer" not in traits.source:
        messages = [replace(m, role="system") if m.role == "developer" else m for m in messages]
    opening = list(takewhile(_is_system, messages))
    rest = [
        replace(m, role="user") if _is_system(m) and m.role in traits.displaced_roles else m
        for m in messages[len(opening) :]
    ]
    if len(opening) > 1 and not traits.takes_two_systems:
        opening = [_joined(opening)]
    if opening and traits.drops_first_system:
        asked = any(message.role == "user" for message in rest[:1])
        return [replace(_joined([*opening, *rest[:asked]]), role="user"), *rest[asked:]]
    return [*opening, *rest]


def with_roles_in_turn(messages: list[Message], traits: TemplateTraits) -> list[Message]:
    """Agents send several messages of one role in a row, and users' messages after results."""
    turns: list[Message] = []
    for message in messages:
        role, last = message.role, turns[-1] if turns else Message("")
        if (
            role == last.role in ("user", "assistant")
            and not last.calls
            and traits.needs_alternation
        ):
            message = _joined([turns.pop(), message])
        elif (last.role, role) == ("tool", "user") and traits.refuses_user_after_results:
            turns.append(_ACKNOWLEDGEMENT)
        turns.append(message)
    return turns


def with_results_in_order(messages: list[Message]) -> list[Message]:
    """Agents send results as they finish, but most templates show no id to pair them by."""
    ordered: list[Message] = []
    for is_results, group in groupby(messages, lambda message: message.role == "tool"):
        run = list(group)
        if is_results and ordered:
            places = {call.id: at for at, call in enumerate(ordered[-1].calls)}
            ids = [str(result.extras.get("tool_call_id")) for result in run]
            if len(places) == len(ordered[-1].calls) and all(id in places for id in ids):
                run.sort(key=lambda result: places[str(result.extras["tool_call_id"])])
        ordered += run
    return ordered


def with_calls_fitted(messages: list[Message], format: ToolFormat) -> list[Message]:
    """The messages with ids and arguments that the format can hold, and a name on each result."""
    fitted, numbers, by_id = [], count(), dict[str | None, PastCall]()
    for message in messages:
        calls = [_fitted(call, next(numbers), format) for call in message.calls]
        by_id.update(zip((call.id for call in message.calls), calls, strict=True))
        extras, given = message.extras, message.extras.get("tool_call_id")
        if message.role == "tool" and isinstance(given, str) and (call := by_id.get(given)):
            extras = {"name": call.name, **extras, "tool_call_id": call.id}
        fitted.append(replace(message, calls=calls, extras=extras))
    return fitted


def with_one_call_a_message(messages: list[Message]) -> list[Message]:
    """The messages with each call in one of its own, which its result follows."""
    runs = [list(run) for _, run in groupby(messages, lambda message: message.role == "tool")]
    split: list[Message] = []
    for run, following in zip(runs, [*runs[1:], []], strict=True):
        for message in run:
            split += _one_by_one(message, following) if len(message.calls) > 1 else [message]
    return split


def with_reasoning_shown(
    messages: list[Message], traits: TemplateTraits, format: ReasoningFormat | None
) -> list[Message]:
    """The messages with what the model wrote before its calls, in a place that is shown."""
    asked = max((at for at, message in enumerate(messages) if message.role == "user"), default=-1)
    shown = []
    for at, message in enumerate(messages):
        text, thought = message.text, message.reasoning
        if (
            message.calls
            and text
            and (
                (thought and traits.refuses_text_and_reasoning_with_calls)
                or (at > asked and traits.puts_text_after_results and traits.shows_reasoning)
            )
        ):
            message = replace(message, parts=(), reasoning=f"{thought}\n\n{text}".lstrip("\n"))
        elif (format and thought and message.calls and at > asked) and not (
            traits.shows_reasoning or traits.takes_reasoning_as_part or format.has_channels
        ):
            line = format.blanks[:1]
            inline = f"{format.opener}{line}{thought}{line}{format.closer}{format.blanks}{text}"
            message = replace(message, parts=[inline], reasoning="")
        shown.append(message)
    return shown


def _fitted(call: PastCall, number: int, format: ToolFormat) -> PastCall:
    given = call.arguments
    if format.arguments != JSON and not isinstance(given, Mapping):  # a call that was cut off
        call = replace(
            call, arguments={"arguments": given if isinstance(given, str) else as_json(given)}
        )
    return replace(call, id=format.past_id(call, number)) if format.past_id else call


def _one_by_one(message: Message, results: list[Message]) -> Iterator[Message]:
    """Takes each call's result out of `results`."""
    for at, call in enumerate(message.calls):
        yield Message(message.role, calls=[call]) if at else replace(message, calls=[call])
        ids = [result.extras.get("tool_call_id") for result in results if result.role == "tool"]
        if call.id in ids:
            yield results.pop(ids.index(call.id))


def _is_system(message: Message) -> bool:
    return message.role in ("system", "developer")


def _joined(messages: list[Message]) -> Message:
    text = "\n\n".join(filter(None, (message.text for message in messages)))
    thought = "\n\n".join(filter(None, (message.reasoning for message in messages)))
    return replace(messages[0], parts=[text], reasoning=thought, calls=messages[-1].calls)
