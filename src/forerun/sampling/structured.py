"""What form an answer must have, and that form as a grammar in llguidance's dialect of Lark."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from forerun.config.fields import check_options, drop_defaults, option, options_of, unknown_name
from forerun.errors import OptionError
from forerun.sampling.json_schema import check_size, prepared_schema
from forerun.sampling.reasoning import REASONING_FORMATS
from forerun.sampling.syntax.expressions import literal
from forerun.utils.textfiles import BYTE_ORDER_MARK

# llguidance's options for JSON that is spaced as by json.dumps.
ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

_FORMS = ("json", "json_object", "regex", "choice", "grammar")
# vLLM's other options, at the values at which they change nothing.
_ONLY_AT: dict[str, tuple[Any, ...]] = {
    "structural_tag": (),
    "backend": ("auto", "guidance"),
    "disable_fallback": (False, True),
}
# Bounded, since a model that is kept from what it wants to say tends to write blanks forever.
_ANY_WHITESPACE = r"[ \t\r\n]{1,40}"


@dataclasses.dataclass(init=False)
class StructuredOutputsParams:
    """The form that an answer must have. Give exactly one of the first five options."""

    json: Any = None  # a JSON Schema: a mapping, its text or a pydantic model
    json_object: bool = option(False, bool, "any JSON object")
    regex: str | None = option(None, str, "the whole answer matches this")
    choice: list[str] | None = option(None, list, "the answer is one of these")
    grammar: str | None = option(None, str, "Lark or GBNF")
    disable_any_whitespace: bool = option(True, bool, "JSON is one line, spaced as by json.dumps")
    whitespace_pattern: str | None = option(None, str, "a regex for the blanks within JSON")
    disable_additional_properties: bool = option(False, bool, "objects have only the listed keys")
    reasoning: str | None = option(
        None,
        str,
        "the answer may first think in <think> tags, or the prompt has already opened them",
        choices=("optional", "started"),
    )
    reasoning_format: str | None = option(
        None, str, "the reasoning's tags, if not <think>", choices=tuple(REASONING_FORMATS)
    )

    def __init__(self, /, **options: Any) -> None:
        drop_defaults(options, _ONLY_AT)
        known = ["json", *options_of(self)]
        for name, value in options.items():
            if name not in known:
                raise unknown_name("structured_outputs option", name, known)
            setattr(self, name, value)
        check_options(self)
        given = [name for name in _FORMS if getattr(self, name) not in (None, False)]
        if len(given) != 1:
            raise OptionError(
                f"structured_outputs needs exactly one of {', '.join(_FORMS)}; it has "
                f"{' and '.join(given) or 'none'}."
            )
        self.form = given[0]
        if self.form != "json" and not getattr(self, self.form):
            raise OptionError(f"The {self.form} is empty; give one, or leave it out.")

    def lark(self) -> str:
        """A whole grammar, without the reasoning. Refuses what is too large or plainly invalid."""
        # Not at the top, where --help would wait for llguidance.
        from forerun.sampling.syntax.translate import NATIVE, regex_as_lark

        if self.regex:
            check_size(self.regex, "The regex")
            return regex_as_lark(self.regex)
        if self.choice:
            check_size("|".join(self.choice), "The choice")
            return f"{NATIVE}start: CHOICE\nCHOICE: " + " | ".join(map(literal, self.choice))
        if self.grammar:
            check_size(self.grammar, "The grammar")
            return self.grammar.removeprefix(BYTE_ORDER_MARK)
        return f"{NATIVE}start: {self.json_rule()}"

    def json_rule(self) -> str:
        """The schema as an expression of Lark."""
        from forerun.sampling.schema.translate import schema_rule

        given = {"type": "object"} if self.json_object else self.json
        schema = prepared_schema(given)
        layout: dict[str, Any] = {"whitespace_pattern": self.whitespace_pattern or _ANY_WHITESPACE}
        if self.disable_any_whitespace and not self.whitespace_pattern:
            layout = ONE_LINE
        closed = self.disable_additional_properties
        return schema_rule(json.dumps(schema, ensure_ascii=False), closed, json.dumps(layout))


def structured_outputs_from(given: Any) -> StructuredOutputsParams | None:
    if given is None or isinstance(given, StructuredOutputsParams):
        return given
    if not isinstance(given, Mapping):
        raise OptionError("structured_outputs must be a StructuredOutputsParams or a mapping.")
    return StructuredOutputsParams(**{str(name): value for name, value in given.items()})
