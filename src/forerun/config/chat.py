"""The options of the conversation layer. Each is a flag of `serve` and `chat`, and a keyword of
`LLM`."""

from dataclasses import dataclass
from typing import Any

from forerun.config.fields import check_options, option
from forerun.config.parser_names import REASONING_PARSERS, TOOL_PARSERS


@dataclass
class ChatConfig:
    """The options of chat templates and of the tool-call and reasoning parsers, checked."""

    chat_template: str | None = option(None, str, "a Jinja file, or the template itself")
    default_chat_template_kwargs: dict[str, Any] | None = option(
        None, dict, "variables for the chat template; a request's own take precedence"
    )
    chat_template_content_format: str = option(
        "auto",
        str,
        "whether the template gets a message's content as text or as a list of parts",
        choices=("auto", "string", "openai"),
    )
    tool_call_parser: str | None = option(
        None,
        str,
        "how the model writes tool calls (default: as its chat template says)",
        choices=tuple(TOOL_PARSERS),
    )
    reasoning_parser: str | None = option(
        None,
        str,
        "how the model sets its reasoning apart (default: as its chat template says)",
        choices=tuple(REASONING_PARSERS),
    )
    exclude_tools_when_tool_choice_none: bool = option(
        False, bool, "leave the tools out of a prompt whose answer may not call them"
    )

    def __post_init__(self) -> None:
        check_options(self)
