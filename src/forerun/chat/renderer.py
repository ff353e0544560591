"""From a chat request to the text of its prompt."""

import re
from dataclasses import replace
from functools import cached_property
from itertools import takewhile

from forerun.chat.chat_request import ChatRequest, Json, Message
from forerun.chat.tools import prompting
from forerun.chat.tools.tool_formats import HERMES, LLAMA, shows_calls, shows_tools, tool_format
from forerun.checkpoints.chat_template import ChatTemplate
from forerun.config.chat import ChatConfig
from forerun.errors import RequestError
from forerun.sampling.structured import END_THINK, THINK

# The variables by which templates turn reasoning on and off.
_THINKING_SWITCHES = ("enable_thinking", "thinking")
_READS_A_SWITCH = re.compile(
    r"\{[{%][^}]*(?<![.'\"\w])(enable_thinking|thinking|reasoning_effort)\b"
)
_NO_REASONING = f"{THINK}\n\n{END_THINK}\n\n"
_ENDS_WITH_NO_REASONING = re.compile(rf"({THINK}\s*)?({END_THINK}\s*)?\Z")
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_PROBE = "probe_of_the_template"
_QUESTION = Message("user", ["?"])
_ROLES = ("system", "developer", "user", "assistant", "tool")


class Renderer:
    """One chat template, with what it can show and what it teaches the model to write."""

    def __init__(self, template: ChatTemplate, config: ChatConfig) -> None:
        self._template = template
        self._source = template.source or ""
        self._config = config
        self._shows_tools = shows_tools(template)
        self._shows_calls = shows_calls(template)
        self.tool_format = tool_format(template, config.tool_call_parser)
        parser = config.reasoning_parser
        has_tags = THINK in self._source or END_THINK in self._source
        self.reasons = parser != "none" if parser else has_tags

    def render(self, request: ChatRequest) -> str:
        continues, opens_turn = request.continue_final_message, request.add_generation_prompt
        opens_turn = not continues if opens_turn is None else opens_turn
        messages = self._adapted(request)
        text = self._template.render(
            [message.for_template(self._lists_parts) for message in messages],
            add_generation_prompt=opens_turn,
            continue_final_message=continues,
            variables=self._variables(request),
        )
        if self.reasons and continues:
            return _with_one_reasoning(text, messages[-1].text)
        if self.reasons and opens_turn and request.thinking is False:
            return self._with_reasoning_closed(text)
        return text

    def reasoning_after(self, prompt: str, request: ChatRequest) -> str | None:
        """Whether the answer may reason ("optional"), or starts within reasoning ("started")."""
        continued = request.messages[-1].text if request.continue_final_message else ""
        ending = continued or prompt.rstrip()[-len(END_THINK) :]
        if not self.reasons or END_THINK in ending:
            return None
        if THINK in ending:
            return "started"
        return None if continued else "optional"

    def sample(self) -> str:
        """A short conversation as the template writes it, or nothing if it refuses."""
        roles = ("system", "user", "assistant", "user")[0 if self._takes_system else 1 :]
        return self._probe([Message(role, ["?"]) for role in roles], self._lists_parts)

    def _variables(self, request: ChatRequest) -> Json:
        variables = dict(self._config.default_chat_template_kwargs or {})
        if request.thinking is not None:
            variables |= dict.fromkeys(_THINKING_SWITCHES, request.thinking)
        if request.reasoning_effort:
            variables["reasoning_effort"] = self._nearest_effort(request.reasoning_effort)
        if request.documents is not None:
            variables["documents"] = request.documents
        tools = [tool.for_template() for tool in request.tools]
        return variables | dict(request.variables) | {"tools": tools or None}

    def _nearest_effort(self, effort: str) -> str:
        """The nearest reasoning effort that the template accepts; of two, the higher."""
        if effort not in _EFFORTS or not self._efforts:
            return effort
        return min(self._efforts, key=lambda e: abs(_EFFORTS.index(e) - _EFFORTS.index(effort)))

    def _adapted(self, request: ChatRequest) -> list[Message]:
        """The messages, with whatever the template would drop or refuse put another way."""
        messages, format = list(request.messages), self.tool_format or HERMES
        if "developer" not in self._source:
            messages = [replace(m, role="system") if m.role == "developer" else m for m in messages]
        messages = self._with_system_text_shown(messages)
        if not self._shows_calls:
            messages = prompting.with_calls_as_text(messages, format)
        elif format is LLAMA:
            messages = prompting.with_one_call_a_message(messages)
        if request.tools and not self._shows_tools:
            takes_system = self._takes_system
            messages = prompting.with_instructions(messages, request.tools, format, takes_system)
        self._check_roles(messages)
        return messages

    def _with_system_text_shown(self, messages: list[Message]) -> list[Message]:
        """Many templates show one system message, at the start, and some show none."""
        opening = len(list(takewhile(_is_system, messages)))
        if opening > 1 and not self._takes_two_systems:
            messages, opening = [_joined(messages[:opening]), *messages[opening:]], 1
        if any(map(_is_system, messages[opening:])) and self._drops_later_system:
            rest = [message for message in messages if not _is_system(message)]
            messages, opening = [_joined(list(filter(_is_system, messages))), *rest], 1
        if opening and self._drops_first_system:
            end = opening + any(message.role == "user" for message in messages[opening:][:1])
            messages = [replace(_joined(messages[:end]), role="user"), *messages[end:]]
        return messages

    def _check_roles(self, messages: list[Message]) -> None:
        """A template may pass over a role that it does not know."""
        roles = list(dict.fromkeys(m.role for m in messages if m.role not in _ROLES))
        if not roles:
            return
        probes = [Message(role, [f"{_PROBE}{at}_"]) for at, role in enumerate(roles)]
        text = self._probe([_QUESTION, *probes], self._lists_parts)
        shown = set(map(int, re.findall(rf"{_PROBE}(\d{{1,9}})_", text)))
        if text and (lost := [role for at, role in enumerate(roles) if at not in shown]):
            raise RequestError(
                f"The chat template leaves out messages of the role {lost[0]!r:.40}; use system, "
                "user, assistant or tool.",
                "messages",
            )

    def _with_reasoning_closed(self, prompt: str) -> str:
        """Appends an empty reasoning, for a template that has no switch or opens one regardless."""
        ending = prompt.rstrip()
        if ending.endswith(THINK):
            return ending.removesuffix(THINK) + _NO_REASONING
        is_settled = ending.endswith(END_THINK) or _READS_A_SWITCH.search(self._source)
        return prompt if is_settled else prompt + _NO_REASONING

    @cached_property
    def _lists_parts(self) -> bool:
        """Whether the template gets content as a list of parts.

        Under "auto", only one that cannot show plain text does.
        """
        format, asked = self._config.chat_template_content_format, [Message("user", [_PROBE])]
        if format != "auto":
            return format == "openai"
        return _PROBE not in self._probe(asked, False) and _PROBE in self._probe(asked, True)

    @cached_property
    def _takes_system(self) -> bool:
        messages = [Message("system", [_PROBE]), Message("user", ["?"])]
        return _PROBE in self._probe(messages, self._lists_parts)

    @cached_property
    def _takes_two_systems(self) -> bool:
        system = Message("system", [_PROBE])
        return self._probe([system, system, _QUESTION], self._lists_parts).count(_PROBE) > 1

    @cached_property
    def _drops_first_system(self) -> bool:
        return self._drops([Message("system", [_PROBE]), _QUESTION])

    @cached_property
    def _drops_later_system(self) -> bool:
        turn = [_QUESTION, Message("assistant", ["?"])]
        return self._drops([*turn, Message("system", [_PROBE]), _QUESTION])

    def _drops(self, messages: list[Message]) -> bool:
        """Whether the probe is lost in silence. A template that refuses it has said why."""
        text = self._probe(messages, self._lists_parts)
        return bool(text) and _PROBE not in text and self._shows_questions

    @cached_property
    def _shows_questions(self) -> bool:
        return _PROBE in self._probe([Message("user", [_PROBE])], self._lists_parts)

    @cached_property
    def _efforts(self) -> list[str]:
        """The levels that the template does not refuse, from the highest."""
        asked = [Message("user", ["?"])]
        return [
            e for e in _EFFORTS[::-1] if self._probe(asked, self._lists_parts, reasoning_effort=e)
        ]

    def _probe(self, messages: list[Message], lists_parts: bool, **variables: str) -> str:
        shown = [message.for_template(lists_parts) for message in messages]
        try:
            return self._template.render(shown, variables=variables)
        except RequestError:
            return ""


def _is_system(message: Message) -> bool:
    return message.role in ("system", "developer")


def _joined(messages: list[Message]) -> Message:
    return replace(messages[0], parts=["\n\n".join(message.text for message in messages)])


def _with_one_reasoning(prompt: str, prefill: str) -> str:
    """Removes the empty reasoning in front of a continued answer that opens its own.

    Some templates put one before every answer.
    """
    if not (prefill.lstrip().startswith(THINK) and prompt.endswith(prefill)):
        return prompt
    return _ENDS_WITH_NO_REASONING.sub("", prompt.removesuffix(prefill)) + prefill
