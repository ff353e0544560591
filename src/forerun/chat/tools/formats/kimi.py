"""Kimi K2: each call has an id, functions.NAME:NUMBER, and JSON arguments."""

from forerun.chat.tools.formats.tool_format import ToolFormat

KIMI = ToolFormat(
    "kimi",
    r"<\|tool_calls_section_begin\|>",
    "<|tool_calls_section_begin|>",
    "<|tool_calls_section_end|>",
    start="<|tool_calls_section_begin|>",
    before_name="<|tool_call_begin|>functions.",
    before_id=":",
    before_arguments="<|tool_call_argument_begin|>",
    after_arguments="<|tool_call_end|>",
    end="<|tool_calls_section_end|>",
    past_id=lambda call, number: f"functions.{call.name}:{number}",
)
