"""What a chat template shows, drops or refuses, as found by rendering small conversations."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from forerun.chat.chat_request import Message, PastCall, Tool
from forerun.checkpoints.chat_template import ChatTemplate
from forerun.errors import RequestError

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

_PROBE = "probe_of_the_template"
_QUESTION, _ANSWER = Message("user", ["?"]), Message("assistant", ["?"])
_TOOL = Tool(f"{_PROBE}_tool", "?", {"type": "object", "properties": {}}).for_template()
_CALL = Message("assistant", calls=[PastCall(f"{_PROBE}_call", {"key": "?"}, "123456789")])
_RESULT = Message("tool", [f"{_PROBE}_result"], extras={"tool_call_id": "123456789"})
_THOUGHT, _TEXT = f"{_PROBE}_thought", f"{_PROBE}_text"


class TemplateTraits:
    """The traits of one template. Each is probed when it is first needed."""

    def __init__(self, template: ChatTemplate, content_format: str) -> None:
        self.source = template.source or ""
        self._template = template
        self._content_format = content_format

    def sample(self) -> str:
        """A short conversation as the template writes it, or nothing if it refuses."""
        roles = ("system", "user", "assistant", "user")[0 if self.takes_system else 1 :]
        return self._probe([Message(role, ["?"]) for role in roles])

    @cached_property
    def tool_sample(self) -> str:
        """A call and its result as the template writes them, or nothing if it refuses."""
        return self._probe([_QUESTION, _CALL, _RESULT], tools=[_TOOL])

    @cached_property
    def lists_parts(self) -> bool:
        """Whether the template gets content as a list of parts.

        Under "auto", only one that cannot show plain text does.
        """
        if self._content_format != "auto":
            return self._content_format == "openai"
        plain, listed = (Message("user", [_PROBE]).for_template(each) for each in (False, True))
        return _PROBE not in self._rendered([plain]) and _PROBE in self._rendered([listed])

    @cached_property
    def shows_tools(self) -> bool:
        text = self._probe([_QUESTION], tools=[_TOOL])
        return _PROBE in text if text else "tools" in self.source

    @cached_property
    def shows_calls(self) -> bool:
        """Whether earlier calls and results reach the prompt. Some templates only mention them."""
        text = self.tool_sample
        return _CALL.calls[0].name in text and _RESULT.text in text if text else self.shows_tools

    @cached_property
    def shows_results(self) -> bool:
        return _RESULT.text in self.tool_sample

    @cached_property
    def shows_reasoning(self) -> bool:
        """Whether the reasoning before a call is shown, given under a key of the message."""
        return _THOUGHT in self._loop(replace(_CALL, reasoning=_THOUGHT))

    @cached_property
    def takes_reasoning_as_part(self) -> bool:
        """Whether the reasoning has to be a part of the content, as for Mistral."""
        answer = replace(_ANSWER, reasoning=_THOUGHT).for_template(reasoning_as_part=True)
        question = _QUESTION.for_template(self.lists_parts)
        text = "" if self.shows_reasoning else self._rendered([question, answer, question])
        return _THOUGHT in text and not re.search("['\"]type['\"]", text)  # not a printed list

    @cached_property
    def refuses_text_and_reasoning_with_calls(self) -> bool:
        both = replace(_CALL, parts=[_TEXT], reasoning=_THOUGHT)
        return self.shows_reasoning and not self._loop(both)

    @cached_property
    def puts_text_after_results(self) -> bool:
        """Whether the text before a call is shown after its result, as if it were the answer."""
        return _TEXT in self._loop(replace(_CALL, parts=[_TEXT])).partition(_RESULT.text)[2]

    @cached_property
    def refuses_user_after_results(self) -> bool:
        loop = [_QUESTION, _CALL, _RESULT]
        return self._refuses([*loop, _QUESTION], but_not=[*loop, _ANSWER, _QUESTION])

    @cached_property
    def needs_alternation(self) -> bool:
        return self._refuses([_QUESTION, _QUESTION], but_not=[_QUESTION, _ANSWER, _QUESTION])

    @cached_property
    def takes_system(self) -> bool:
        return _PROBE in self._probe([Message("system", [_PROBE]), _QUESTION])

    @cached_property
    def takes_two_systems(self) -> bool:
        system = Message("system", [_PROBE])
        return self._probe([system, system, _QUESTION]).count(_PROBE) > 1

    @cached_property
    def drops_first_system(self) -> bool:
        """Whether it is lost in silence. A template that refuses it has said why."""
        text = self._probe([Message("system", [_PROBE]), _QUESTION])
        return bool(text) and _PROBE not in text and self._shows_questions

    @cached_property
    def displaced_roles(self) -> set[str]:
        """The roles for instructions that it drops, refuses or moves, after the first turn."""
        turn = [_QUESTION, Message("assistant", [_TEXT])]
        return {
            role
            for role in ("system", "developer")
            if self._shows_questions
            and _THOUGHT
            not in self._probe([*turn, Message(role, [_THOUGHT]), _QUESTION]).rpartition(_TEXT)[2]
        }

    @cached_property
    def efforts(self) -> list[str]:
        """The levels that the template does not refuse, from the highest."""
        return [e for e in EFFORTS[::-1] if self._probe([_QUESTION], reasoning_effort=e)]

    def dropped_roles(self, roles: Sequence[str]) -> list[str]:
        probes = [Message(role, [f"{_PROBE}{at}_"]) for at, role in enumerate(roles)]
        text = self._probe([_QUESTION, *probes]) if roles else ""
        shown = set(map(int, re.findall(rf"{_PROBE}(\d{{1,9}})_", text)))
        return [role for at, role in enumerate(roles) if text and at not in shown]

    @cached_property
    def _shows_questions(self) -> bool:
        return _PROBE in self._probe([Message("user", [_PROBE])])

    def _loop(self, call: Message) -> str:
        switches = {"enable_thinking": True, "thinking": True}
        return self._probe([_QUESTION, call, _RESULT], tools=[_TOOL], **switches)

    def _refuses(self, messages: list[Message], but_not: list[Message]) -> bool:
        return not self._probe(messages) and bool(self._probe(but_not))

    def _probe(self, messages: list[Message], **variables: Any) -> str:
        return self._rendered([m.for_template(self.lists_parts) for m in messages], **variables)

    def _rendered(self, messages: list[dict[str, Any]], **variables: Any) -> str:
        try:
            return self._template.render(messages, variables=variables)
        except RequestError:
            return ""
