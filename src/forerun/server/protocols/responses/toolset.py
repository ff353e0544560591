"""The tools of a Responses request, as the plain functions that a chat template can show."""

from collections.abc import Iterable
from typing import NamedTuple

from forerun.chat.chat_request import Json, Tool
from forerun.server.protocols.body_part import BodyPart, skip
from forerun.server.protocols.openai.unknown_fields import log_once

# A custom tool takes free text. The model sees a function with this one parameter.
CUSTOM_INPUT = "input"
TOOL_SEARCH = "tool_search"
_DEFAULT_NAMESPACE = "functions"


class ToolOrigin(NamedTuple):
    """What the client declared for a function that the model sees."""

    kind: str  # "function", "custom" or "tool_search"
    name: str
    namespace: str | None = None


def function_name(part: BodyPart, namespace: str | None = None) -> str:
    """The model's name for the tool that an object declares, calls or chooses."""
    name: str = part.get("name", str)
    namespace = namespace or part.get("namespace", str, _DEFAULT_NAMESPACE)
    if not namespace or namespace == _DEFAULT_NAMESPACE:
        return name
    return f"{namespace.rstrip('_')}__{name}"


class Toolset:
    """The functions that stand for a request's tools, and the way back from a call's name."""

    def __init__(self, declared: Iterable[BodyPart]) -> None:
        self.functions: list[Tool] = []
        self._origins: dict[str, ToolOrigin] = {}
        for tool in declared:
            self._add(tool)

    def load(self, tools: Iterable[BodyPart]) -> None:
        """Adds tools that an input item brings. They replace earlier ones of their names."""
        loaded = Toolset(tools)
        self._origins |= loaded._origins
        by_name = {tool.name: tool for tool in loaded.functions}
        self.functions = [by_name.pop(tool.name, tool) for tool in self.functions]
        self.functions += by_name.values()

    def origin(self, name: str) -> ToolOrigin:
        return self._origins.get(name, ToolOrigin("function", name))

    def _add(self, tool: BodyPart, namespace: str | None = None, preface: str = "") -> None:
        kind = tool.get("type", str, "function")
        description = "\n\n".join(filter(None, [preface, tool.get("description", str, "")]))
        if kind == "namespace" and namespace is None:
            for place, member in enumerate(tool.parts("tools")):
                self._add(member, tool.get("name", str), "" if place else description)
            return
        schema, strict = tool.get("parameters", dict, None), tool.get("strict", bool, False)
        if kind == TOOL_SEARCH and tool.fields.get("execution") == "client":
            name = own_name = TOOL_SEARCH
        elif kind in ("function", "custom"):
            name, own_name = function_name(tool, namespace), tool.get("name", str)
        else:
            skip("Tools", kind)
            return
        if kind == "custom":
            schema, note, strict = _custom_input(tool.part("format"))
            description = f"{description}\n\n{note}".strip()
        self.functions.append(tool.tool(name, description, schema, strict))
        self._origins[name] = ToolOrigin(kind, own_name, namespace)


def _custom_input(format: BodyPart) -> tuple[Json, str, bool]:
    """A custom tool's schema, what its description says of the text, and whether it is strict."""
    text: Json = {"type": "string"}
    note = f"Pass the whole text as the argument `{CUSTOM_INPUT}`."
    if format.get("type", str, "text") == "grammar":
        syntax, definition = format.get("syntax", str), format.get("definition", str)
        if syntax == "regex":
            text["pattern"] = f"^(?:{definition})$"
        elif syntax == "lark":
            note += f" It must follow this Lark grammar:\n{definition}"
            log_once("A custom tool's Lark grammar is shown to the model, but not enforced.")
        else:
            raise format.invalid("syntax", 'it should be "lark" or "regex"')
    schema = {"type": "object", "properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]}
    return schema, note, "pattern" in text


def tool_choice_fields(given: str | Json | None) -> Json:
    """The fields of a `ChatRequest` that a `tool_choice` sets."""
    if not isinstance(given, dict):
        return {"tool_choice": given or "auto"}
    choice = BodyPart(given, "tool_choice")
    kind = choice.get("type", str)
    if kind in ("function", "custom"):
        named = [function_name(choice)]
        return {"tool_choice": "required", "allowed_tools": named, "parallel_tool_calls": False}
    if kind != "allowed_tools":
        raise choice.invalid("type", f"a tool of the type {kind!r:.40} cannot be run here")
    if (mode := choice.get("mode", str, "auto")) not in ("auto", "required"):
        raise choice.invalid("mode", 'it should be "auto" or "required"')
    own = (t for t in choice.parts("tools") if t.fields.get("type") in ("function", "custom"))
    return {"tool_choice": mode, "allowed_tools": list(map(function_name, own))}
