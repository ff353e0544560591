"""Renders conversations with a model's Jinja template, as transformers does."""

import json
import uuid
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from forerun.checkpoints.repository import Repository
from forerun.errors import OptionError, RequestError, first_line
from forerun.utils.textfiles import read_text

Message = Mapping[str, Any]


def find_chat_templates(
    repository: Repository, tokenizer_config: Mapping[str, Any]
) -> dict[str, str]:
    """The model's templates by name. Those that are used are `default` and `tool_use`."""
    if path := repository.find("chat_template.jinja"):
        for_tools = repository.find("additional_chat_templates/tool_use.jinja")
        paths = {"default": path, "tool_use": for_tools}
        return {name: read_text(found) for name, found in paths.items() if found}
    given = tokenizer_config.get("chat_template")
    given = given or repository.json("chat_template.json").get("chat_template")
    if isinstance(given, list):
        given = {str(e.get("name")): e.get("template") for e in given if isinstance(e, dict)}
    named = given if isinstance(given, dict) else {"default": given}
    return {name: source for name, source in named.items() if isinstance(source, str)}


def find_chat_template(repository: Repository, tokenizer_config: Mapping[str, Any]) -> str | None:
    return find_chat_templates(repository, tokenizer_config).get("default")


def read_template(given: str) -> str:
    """The checked source for --chat-template, which is a file or the template itself."""
    is_literal = "{{" in given or "{%" in given
    source = given if is_literal else read_text(Path(given).expanduser())
    name = "--chat-template" if is_literal else given
    if not source.strip():
        raise OptionError(f"{name} is empty; write a Jinja chat template in it.")
    check_syntax(source, name)
    return source


def check_syntax(source: str, name: str) -> None:
    try:
        _compile(source)
    except jinja2.TemplateSyntaxError as error:
        raise OptionError(
            f"{name}, line {error.lineno}, is not a valid Jinja template ({first_line(error)})."
        ) from None
    except Exception as error:  # from Python's compiler, to which Jinja hands it
        raise OptionError(f"{name} is not a valid Jinja template ({first_line(error)}).") from None


class ChatTemplate:
    """A model's Jinja template. `source` is one template, or several by name."""

    def __init__(
        self, source: str | Mapping[str, str] | None, special_tokens: Mapping[str, str]
    ) -> None:
        named = {"default": source} if isinstance(source, str) else source or {}
        self.source = named.get("default")
        self._tool_use = named.get("tool_use")
        self._special_tokens = special_tokens

    def with_source(self, source: str) -> "ChatTemplate":
        return ChatTemplate(source, self._special_tokens)

    def for_tools(self) -> "ChatTemplate":
        """The template for a conversation that has tools."""
        return self.with_source(self._tool_use) if self._tool_use else self

    def render(
        self,
        messages: Sequence[Message],
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """Renders the prompt's text. The messages reach the template as they are."""
        if add_generation_prompt and continue_final_message:
            raise RequestError("continue_final_message needs add_generation_prompt set to false.")
        context = {"tools": None, "documents": None, **self._special_tokens, **(variables or {})}
        context["add_generation_prompt"] = add_generation_prompt
        if continue_final_message:
            return self._continued(messages, context)
        return self._rendered(messages, context)

    def _continued(self, messages: Sequence[Message], context: dict[str, Any]) -> str:
        """The text up to the last message, and then exactly that message's text."""
        *earlier, last = messages
        content, mark = last["content"], str(uuid.uuid4().int)
        prefill = content if isinstance(content, str) else content[-1]["text"]

        def up_to_mark(text: str) -> str:
            given = (
                text if isinstance(content, str) else [*content[:-1], {**content[-1], "text": text}]
            )
            rendered = self._rendered([*earlier, {**last, "content": given}], context)
            if mark not in rendered:
                raise RequestError("The chat template drops the message that is to be continued.")
            return rendered.rpartition(mark)[0].replace(mark, "")

        whole = up_to_mark(prefill + mark)
        # The template may have trimmed or rewritten it.
        return whole if whole.endswith(prefill) else up_to_mark(mark) + prefill

    def _rendered(self, messages: Sequence[Message], context: dict[str, Any]) -> str:
        if self.source is None:
            raise RequestError("This model has no chat template; supply one or send plain text.")
        try:
            return _compile(self.source).render(context | {"messages": messages})
        except Exception as error:  # a template can raise anything
            raise RequestError(
                f"The chat template refused the conversation ({first_line(error)})."
            ) from None


class _GenerationTag(jinja2.ext.Extension):
    """{% generation %} marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """The `tojson` filter, without the HTML escaping of Jinja's own."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(source)
