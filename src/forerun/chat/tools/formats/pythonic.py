"""Calls as Python writes them: LFM2 and LFM2.5, Llama's pythonic templates and OLMo 3."""

from dataclasses import replace

from forerun.chat.tools.arguments.literal import PYTHON
from forerun.chat.tools.formats.tool_format import ToolFormat

LFM = ToolFormat(
    "lfm",
    # The first templates only list the tools.
    r"<\|tool_call_start\|>|<\|tool_list_start\|>|List of tools: \[",
    "<|tool_call_start|>",
    "<|tool_call_end|>",
    start="<|tool_call_start|>[",
    before_name="",
    before_arguments="",
    arguments=PYTHON,
    after_arguments="",
    between=", ",
    end="]<|tool_call_end|>",
)
PYTHONIC = replace(
    LFM,
    family="pythonic",
    sign=r"\[func_name1\(",
    opener="<|python_start|>",
    closer="<|python_end|>",
    start="[",
    end="]",
    is_bare=True,
)
OLMO = replace(
    LFM,
    family="olmo",
    sign=r"(?s)\A(?!.*<invoke ).*<function_calls>",
    opener="<function_calls>",
    closer="</function_calls>",
    start="<function_calls>",
    between="\n",
    end="</function_calls>",
)
