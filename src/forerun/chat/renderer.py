"""From a chat request to the text of its prompt."""

import re

from forerun.chat import history
from forerun.chat.chat_request import ChatRequest, Json, Message
from forerun.chat.template_traits import EFFORTS, TemplateTraits
from forerun.chat.tools import prompting
from forerun.chat.tools.formats.catalog import find_tool_format
from forerun.chat.tools.formats.hermes import HERMES
from forerun.chat.tools.formats.tool_format import ToolFormat
from forerun.checkpoints.chat_template import ChatTemplate
from forerun.config.chat import ChatConfig
from forerun.config.parser_names import REASONING_PARSERS
from forerun.errors import RequestError
from forerun.sampling.reasoning import ReasoningFormat, reasoning_format

# The variables by which templates turn reasoning on and off, and learn of its budget.
_THINKING_SWITCHES = ("enable_thinking", "thinking")
_BUDGETS = ("thinking_budget", "thinking_token_budget", "reasoning_budget")
_READS_A_SWITCH = re.compile(
    r"\{[{%][^}]*(?<![.'\"\w])(enable_thinking|thinking|reasoning_effort)\b"
)
_ROLES = ("system", "developer", "user", "assistant", "tool")


class Renderer:
    """One chat template, with what it can show and what it teaches the model to write."""

    def __init__(self, template: ChatTemplate, config: ChatConfig) -> None:
        self._template = template
        self._config = config
        self.traits = TemplateTraits(template, config.chat_template_content_format)
        self.tool_format = self._find_tool_format()  # None if it is not known
        self.reasoning_format = self._find_reasoning_format()

    def render(self, request: ChatRequest) -> str:
        continues, opens_turn = request.continue_final_message, request.add_generation_prompt
        opens_turn = not continues if opens_turn is None else opens_turn
        messages, traits, format = self._adapted(request), self.traits, self.reasoning_format
        text = self._template.render(
            [
                m.for_template(
                    traits.lists_parts, bool(m.reasoning) and traits.takes_reasoning_as_part
                )
                for m in messages
            ],
            add_generation_prompt=opens_turn,
            continue_final_message=continues,
            variables=self._variables(request),
        )
        if format and continues:
            return _with_one_reasoning(text, messages[-1].text, format)
        if format and opens_turn and request.thinking is False:
            return self._with_reasoning_closed(text, format)
        return text

    def reasoning_after(self, prompt: str, request: ChatRequest) -> str | None:
        """Whether the answer may reason ("optional"), or starts within reasoning ("started")."""
        if not (format := self.reasoning_format):
            return None
        opener = format.opener.rstrip()
        if request.continue_final_message and (continued := request.messages[-1].text):
            return "started" if opener in continued and format.closer not in continued else None
        ending = prompt.rstrip()
        if ending.endswith(format.empty if format.has_channels else format.closer):
            return None
        return "started" if ending.endswith(opener) else "optional"

    def _find_tool_format(self) -> ToolFormat | None:
        traits, parser = self.traits, self._config.tool_call_parser
        found = find_tool_format(traits.source + traits.tool_sample, parser)
        if parser or traits.shows_tools:
            return found
        return found if found and traits.shows_calls else HERMES

    def _find_reasoning_format(self) -> ReasoningFormat | None:
        if self.tool_format and self.tool_format.channels:  # no part can be read without them
            return self.tool_format.channels
        name = REASONING_PARSERS.get(self._config.reasoning_parser or "")
        return None if name == "none" else reasoning_format(self.traits.source, name)

    def _variables(self, request: ChatRequest) -> Json:
        variables = dict(self._config.default_chat_template_kwargs or {})
        if request.thinking is not None:
            variables |= dict.fromkeys(_THINKING_SWITCHES, request.thinking)
        if request.reasoning_effort:
            variables["reasoning_effort"] = self._nearest_effort(request.reasoning_effort)
        if request.thinking_budget is not None:
            variables |= dict.fromkeys(_BUDGETS, request.thinking_budget)
        if request.documents is not None:
            variables["documents"] = request.documents
        tools = [tool.for_template() for tool in request.tools]
        return variables | dict(request.variables) | {"tools": tools or None}

    def _nearest_effort(self, effort: str) -> str:
        """The nearest reasoning effort that the model knows; of two, the higher."""
        known = (self.reasoning_format and self.reasoning_format.efforts) or self.traits.efforts
        if effort not in EFFORTS or not known:
            return effort
        return min(known, key=lambda e: abs(EFFORTS.index(e) - EFFORTS.index(effort)))

    def _adapted(self, request: ChatRequest) -> list[Message]:
        """The messages, with whatever the template would drop or refuse put another way."""
        traits, format = self.traits, self.tool_format or HERMES
        messages = history.with_system_text_shown(list(request.messages), traits)
        messages = history.with_calls_fitted(history.with_results_in_order(messages), format)
        messages = history.with_reasoning_shown(messages, traits, self.reasoning_format)
        if not traits.shows_calls:
            keeps_results = traits.shows_tools and traits.shows_results
            messages = prompting.with_calls_as_text(messages, format, keeps_results)
        elif format.is_one_a_message:
            messages = history.with_one_call_a_message(messages)
        if request.tools and not traits.shows_tools:
            takes_system = traits.takes_system
            messages = prompting.with_instructions(messages, request.tools, format, takes_system)
        roles = list(dict.fromkeys(m.role for m in messages if m.role not in _ROLES))
        if lost := traits.dropped_roles(roles):
            raise RequestError(
                f"The chat template leaves out messages of the role {lost[0]!r:.40}; use system, "
                "user, assistant or tool.",
                "messages",
            )
        # A message that is continued must stay the end of the prompt, just as it is.
        kept = len(messages) - request.continue_final_message
        return [*history.with_roles_in_turn(messages[:kept], traits), *messages[kept:]]

    def _with_reasoning_closed(self, prompt: str, format: ReasoningFormat) -> str:
        """Appends an empty reasoning, for a template that has no switch or opens one regardless."""
        ending, opener = prompt.rstrip(), format.opener.rstrip()
        if ending.endswith(opener):
            return ending.removesuffix(opener) + format.empty
        is_settled = ending.endswith(format.closer) or _READS_A_SWITCH.search(self.traits.source)
        return prompt if is_settled and not format.has_channels else prompt + format.empty


def _with_one_reasoning(prompt: str, prefill: str, format: ReasoningFormat) -> str:
    """Removes the empty reasoning in front of a continued answer that opens its own.

    Some templates put one before every answer.
    """
    opener = format.opener.rstrip()
    if not (prefill.lstrip().startswith(opener) and prompt.endswith(prefill)):
        return prompt
    empty = rf"({re.escape(opener)}\s*)?({re.escape(format.closer)}\s*)?\Z"
    return re.sub(empty, "", prompt.removesuffix(prefill)) + prefill
