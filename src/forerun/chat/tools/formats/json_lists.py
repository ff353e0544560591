"""A JSON list of calls after a tag: Granite 3, Nemotron Nano 2, Jamba, Phi-4 mini and Command."""

from forerun.chat.tools.formats.tool_format import ToolFormat, json_list

GRANITE = json_list("granite", r"<\|tool_call\|> followed by a JSON list", "<|tool_call|>")
NEMOTRON = json_list("nemotron", "<TOOLCALL>", "<TOOLCALL>", "</TOOLCALL>")
JAMBA = json_list("jamba", r"<tool_calls>\s*[\[{]", "<tool_calls>", "</tool_calls>")
PHI = json_list("phi", r"functools\[", "functools")
COHERE = ToolFormat(
    "cohere",
    r"<\|START_ACTION\|>",
    "<|START_ACTION|>",
    "<|END_ACTION|>",
    start="<|START_ACTION|>[\n    ",
    before_name='{"tool_call_id": "0", "tool_name": "',
    before_arguments='", "parameters": ',
    between=",\n    ",
    end="\n]<|END_ACTION|>",
)
