"""What a request's `tools` and `tool_choice` ask for, and the grammar that holds a model to it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from forerun.chat.chat_request import ChatRequest, Json, Tool
from forerun.chat.tools.formats.hermes import HERMES
from forerun.chat.tools.formats.tool_format import ToolFormat
from forerun.errors import ForerunError, RequestError
from forerun.sampling.grammars import Grammars
from forerun.sampling.json_schema import prepared_schema
from forerun.sampling.reasoning import ReasoningFormat
from forerun.sampling.speller import Speller
from forerun.sampling.structured import StructuredOutputsParams
from forerun.sampling.syntax.expressions import nested
from forerun.sampling.syntax.translate import NATIVE, as_lark

# A model that wants to go on in prose, or to invent the result, passes over the end-of-text token.
# If only a call could follow, it would write calls forever, so it may start these, and is cut off.
_WAY_OUT = r'("\n" (/[^<]{1,12}/ | %s)?)?'
_CALL_ID = "/[0-9A-Za-z]{1,9}/"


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
        """Whether all that starts like a call is a valid one, so it can be announced at once."""
        return self.needs_grammar and (self.is_required or not self.answer)

    def grammar(
        self,
        grammars: Grammars,
        vocabulary: Mapping[str, int],
        reasoning: str | None,
        reasoning_format: ReasoningFormat,
    ) -> StructuredOutputsParams:
        """The form of the whole answer, compiled here so that a refusal can name its tool."""
        speller = grammars.speller
        thought = grammars.thought(reasoning, reasoning_format)
        reply = f"start: {self._reply(speller, vocabulary)}\ncall: " + " | ".join(
            self._call(function, speller) for function in self.functions
        )
        lark = f"start: {thought} {nested(reply)}" if thought else reply
        form = StructuredOutputsParams(grammar=NATIVE + lark)
        try:
            grammars.compiled(form)
        except ForerunError:
            for function in self.functions:
                with _blaming(function):
                    schema = self._schema(function)
                    grammars.compiled(
                        StructuredOutputsParams(json=schema, disable_additional_properties=True)
                    )
            raise
        return form

    def _reply(self, speller: Speller, vocabulary: Mapping[str, int]) -> str:
        """Lark's expression for all that follows the reasoning."""
        format, calls = self.format, self._calls(speller)
        start = calls if format.channels else f"{self._spelt(format.start, speller)} {calls}"
        if format.lead:
            start = f"({speller.spell(format.lead)})? {start}"
        if self.is_required:
            return start
        if format.is_bare:
            start = f"({speller.spell(format.opener)})? {start}"
        header = speller.spell(format.channels.answer_header) if format.channels else ""
        if self.answer:
            return f"{start} | {header} {nested(as_lark(self.answer.lark(), vocabulary))}"
        if format.channels:
            return f"{start} | {header} /(?s:.+)/"
        if format.is_bare:
            return rf"{start} | /[^\{(format.start + format.before_name)[0]}<\s](?s:.*)/"
        opening = self._spelt(format.start.removeprefix(format.opener), speller)
        return f"{speller.text_until(format.opener)} {opening} {calls} | /(?s:.+)/"

    def _calls(self, speller: Speller) -> str:
        """Lark's expression for the calls, from the first one to the end."""
        format, between, is_single = self.format, self.format.between, self.is_single
        if format.channels:
            between = format.end + format.channels.closer + format.channels.next_message
            is_single = is_single or format.is_one_a_message
        end = self._spelt(format.end, speller)
        if is_single:
            return f"call {end}"
        has_way_out = between.startswith(f"{format.end}\n<")
        way_out = _WAY_OUT % speller.spell("<tool_response>") if has_way_out else ""
        return f"call ({self._spelt(between, speller)} call)* {end} {way_out}"

    def _call(self, function: Tool, speller: Speller) -> str:
        format, name = self.format, function.name
        with _blaming(function):
            arguments = format.arguments.rule(self._schema(function), speller)
        if format.channels:
            head = f"({' | '.join(map(speller.spell, format.heads(name)))})"
        elif format.before_id:
            head = f"{speller.spell(format.before_name + name)} "
            head += f"({speller.spell(format.before_id)} {_CALL_ID})? "
            head += speller.spell(format.before_arguments)
        else:
            head = self._spelt(format.before_name + name + format.before_arguments, speller)
        return f"{head} {arguments} {self._spelt(format.after_arguments, speller)}"

    def _spelt(self, text: str, speller: Speller) -> str:
        return speller.spell(text, self.format.is_json_object)

    def _schema(self, function: Tool) -> Json:
        schema = function.parameters or {"properties": {}}
        types = schema.get("type") or "object"
        if "object" not in (types if isinstance(types, list) else [types]):
            raise ForerunError("The schema's keyword type must be object.")
        # Under `auto`, a function that is not strict may have a schema that cannot be compiled.
        is_enforced = self.is_required or function.strict
        return prepared_schema(schema if is_enforced else {}) | {"type": "object"}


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
