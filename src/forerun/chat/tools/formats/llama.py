"""Llama 3.1 and later: the whole answer is a JSON object."""

from forerun.chat.tools.formats.tool_format import ToolFormat

LLAMA = ToolFormat(
    "llama",
    r"(?s)\A(?!.*<function=)(?=.*<\|start_header_id\|>).*ipython",
    "<|python_tag|>",
    before_arguments='", "parameters": ',
    between="; ",
    is_bare=True,
    is_one_a_message=True,
)
