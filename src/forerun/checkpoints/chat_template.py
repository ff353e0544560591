"""Renders conversations with a model's Jinja template, as transformers does."""

import json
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


def find_chat_template(repository: Repository, tokenizer_config: Mapping[str, Any]) -> str | None:
    if path := repository.find("chat_template.jinja"):
        return read_text(path)
    source = tokenizer_config.get("chat_template")
    source = source or repository.json("chat_template.json").get("chat_template")
    if isinstance(source, list):
        named = [entry for entry in source if isinstance(entry, dict)]
        source = {entry.get("name"): entry.get("template") for entry in named}.get("default")
    return source if isinstance(source, str) else None


def read_template(given: str) -> str:
    """--chat-template: a file, or the template itself."""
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
    def __init__(self, source: str | None, special_tokens: Mapping[str, str]) -> None:
        self.source = source
        self._special_tokens = special_tokens

    def render(
        self,
        messages: Sequence[Message],
        *,
        source: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        source = source or self.source
        if source is None:
            raise RequestError("This model has no chat template; supply one or send plain text.")
        if add_generation_prompt and continue_final_message:
            raise RequestError("continue_final_message needs add_generation_prompt set to false.")
        if not isinstance(messages, Sequence) or not messages:
            raise RequestError("A conversation is a list of at least one message.")
        plain = [_with_plain_content(message) for message in messages]
        context = {"tools": None, "documents": None, **self._special_tokens, **(variables or {})}
        context |= {"messages": plain, "add_generation_prompt": add_generation_prompt}
        try:
            text = _compile(source).render(context)
        except Exception as error:  # a template can raise anything
            raise RequestError(
                f"The chat template refused the conversation ({first_line(error)})."
            ) from None
        return _cut_after(text, plain[-1]["content"]) if continue_final_message else text


def _with_plain_content(message: Any) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError("Each message must be a mapping with a `role` and a `content`.")
    content = message.get("content")
    if isinstance(content, list):
        content = "\n".join(map(_text_of_part, content))
    if content is not None and not isinstance(content, str):
        raise RequestError("A message's `content` must be text or a list of text parts.")
    return {**message, "content": content or ""}


def _text_of_part(part: Any) -> str:
    text = part.get("text") if isinstance(part, Mapping) else part
    if not isinstance(text, str):
        raise RequestError("Only text parts are supported in a message's `content`.")
    return text


def _cut_after(text: str, final_content: str) -> str:
    """Drops the end-of-turn marks. Templates may have trimmed the message."""
    for spelling in (final_content.lstrip(), final_content.strip()):
        if spelling and (start := text.rfind(spelling)) >= 0:
            return text[: start + len(spelling)]
    raise RequestError("The final message is empty or was rewritten, so it cannot be continued.")


class _GenerationTag(jinja2.ext.Extension):
    """{% generation %} marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter would escape HTML."""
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
