"""What a request's `tools` and `tool_choice` ask for, and the grammar that holds a model to it."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from forerun.chat.chat_request import ChatRequest, Tool
from forerun.chat.tools.tool_formats import HERMES, TAGS, ToolFormat
from forerun.errors import ForerunError, RequestError
from forerun.sampling.grammars import Grammars
from forerun.sampling.structured import StructuredOutputsParams
from forerun.sampling.syntax.expressions import literal, nested
from forerun.sampling.syntax.translate import NATIVE, as_lark

_TAG = re.compile(f"({'|'.join(map(re.escape, TAGS))})")
# The lexer never backs up, so a call that may also be the start of a JSON answer is cut as JSON is.
_JSON_LEXEME = re.compile(r'"[^"]*"|[:,] |[{}]|[^"{}]+')
# A model that wants to go on in prose, or to invent the result, passes over the end-of-text token.
# If only a call could follow, it would write calls forever, so it may start these, and is cut off.
_WAY_OUT = r'("\n" (/[^<]{1,12}/ | "<tool_response>")?)?'


@dataclass(frozen=True)
class ToolChoice:
    """The calls that one answer may or must hold."""

    format: ToolFormat
    functions: list[Tool]  # those that may be called
    is_required: bool
    is_single: bool
    # The form of an answer that makes no call.
    answer: StructuredOutputsParams | None

    @property
    def needs_grammar(self) -> bool:
        return self.is_required or bool(self.answer) or any(f.strict for f in self.functions)

    @property
    def is_certain(self) -> bool:
        """Whether all that starts like a call is a valid one, so it can be sent as it comes."""
        return self.needs_grammar and (self.is_required or not self.answer)

    def grammar(
        self, grammars: Grammars, vocabulary: Mapping[str, int], reasoning: str | None
    ) -> StructuredOutputsParams:
        """The form of the whole answer, compiled here so that a refusal can name its tool."""
        form = StructuredOutputsParams(
            grammar=self._lark(grammars, vocabulary), reasoning=reasoning
        )
        try:
            grammars.compiled(form)
        except ForerunError:
            for function in self.functions:
                with _blaming(function):
                    grammars.compiled(self._arguments(function))
            raise
        return form

    def _lark(self, grammars: Grammars, vocabulary: Mapping[str, int]) -> str:
        format = self.format
        calls = " | ".join(self._call(function, grammars) for function in self.functions)
        more = "" if self.is_single else f"({_spelt(format.between, grammars)} call)*"
        rest = f"call {more} {_spelt(format.end, grammars)}"
        if format is HERMES and not self.is_single:
            rest += f" {_WAY_OUT}"
        start = f"{_spelt(format.start, grammars)} {rest}"
        if format.is_bare and not self.is_required:
            start = f"{grammars.marker(format.opener)}? {start}"

        if self.is_required:
            other = ""
        elif self.answer:
            other = f"| {nested(as_lark(self.answer.lark(), vocabulary))}"
        elif format.is_bare:
            other = r"| /[^{<\s](?s:.*)/"
        else:
            opening = _spelt(format.start.removeprefix(format.opener), grammars)
            start, other = f"{grammars.text_until(format.opener)} {opening} {rest}", "| /(?s:.+)/"
        return f"{NATIVE}start: {start} {other}\ncall: {calls}"

    def _call(self, function: Tool, grammars: Grammars) -> str:
        format = self.format
        with _blaming(function):
            arguments = self._arguments(function).json_rule()
        head = _spelt(format.before_name + function.name + format.before_arguments, grammars)
        return f"{head} {arguments} {_spelt(format.after_arguments, grammars)}"

    def _arguments(self, function: Tool) -> StructuredOutputsParams:
        schema = function.parameters or {"properties": {}}
        types = schema.get("type") or "object"
        if "object" not in (types if isinstance(types, list) else [types]):
            raise ForerunError("The schema's keyword type must be object.")
        # Under `auto`, a function that is not strict may have a schema that cannot be compiled.
        is_enforced = self.is_required or function.strict
        return StructuredOutputsParams(
            json=(schema if is_enforced else {}) | {"type": "object"},
            disable_additional_properties=True,
        )


@contextmanager
def _blaming(function: Tool) -> Iterator[None]:
    try:
        yield
    except ForerunError as error:
        raise RequestError(f"The tool {function.name}: {error}", "tools") from None


def tool_choice(
    request: ChatRequest, format: ToolFormat | None, answer: StructuredOutputsParams | None
) -> ToolChoice | None:
    """The calls that the answer may hold. None if it can hold no call."""
    named = {tool.name: tool for tool in request.tools}
    if len(named) < len(request.tools):
        raise RequestError("Two tools have the same name; rename one.", "tools")
    if request.tool_choice == "none":
        return None
    allowed = dict.fromkeys(named if request.allowed_tools is None else request.allowed_tools)
    is_required = request.tool_choice == "required"
    if not (allowed and named):
        if is_required:
            raise RequestError("This tool_choice needs tools; give some.", "tool_choice")
        return None
    if missing := [name for name in allowed if name not in named]:
        raise RequestError(f"tool_choice names {missing[0]}, which is not in tools.", "tool_choice")
    if format is None and not is_required:
        if not request.parses_calls:
            return None
        raise RequestError(
            "This model's format for tool calls is not known; start the server with "
            '--tool-call-parser, or set tool_choice to "required" or to one tool.',
            "tool_choice",
        )
    functions = [named[name] for name in allowed]
    is_single = not request.parallel_tool_calls
    return ToolChoice(format or HERMES, functions, is_required, is_single, answer)


def _spelt(text: str, grammars: Grammars) -> str:
    """Lark's expression for a text that may hold tags."""
    return " ".join(
        grammars.marker(part)
        if part in TAGS
        else " ".join(map(literal, _JSON_LEXEME.findall(part)))
        for part in _TAG.split(text)
    )
