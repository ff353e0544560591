"""Gemma 4 and FunctionGemma: call:name{key:value}, with a token for a quote."""

from forerun.chat.tools.arguments.literal import LiteralSyntax
from forerun.chat.tools.formats.tool_format import ToolFormat


def _gemma(family: str, sign: str, tags: tuple[str, str], quote: str, handover: str) -> ToolFormat:
    opener, closer = tags
    return ToolFormat(
        family,
        sign,
        opener,
        closer,
        start=opener,
        before_name="call:",
        before_arguments="",
        arguments=LiteralSyntax(raw_quote=quote),
        after_arguments="",
        between=closer + opener,
        end=closer,
        handover=handover,
    )


GEMMA4 = _gemma(
    "gemma4", r"<\|tool_call>", ("<|tool_call>", "<tool_call|>"), '<|"|>', "<|tool_response>"
)
FUNCTION_GEMMA = _gemma(
    "functiongemma",
    "<start_function_call>",
    ("<start_function_call>", "<end_function_call>"),
    "<escape>",
    "<start_function_response>",
)
