"""GLM and Laguna: a name, then keys and values in tags. Before GLM-4.7, each tag has a line."""

from dataclasses import replace

from forerun.chat.tools.arguments.tagged import TaggedSyntax
from forerun.chat.tools.formats.tool_format import ToolFormat

GLM = ToolFormat(
    "glm",
    "<arg_key>",
    "<tool_call>",
    "</tool_call>",
    start="<tool_call>",
    before_name="",
    before_arguments="",
    arguments=TaggedSyntax("<arg_key>", "</arg_key><arg_value>", "</arg_value>"),
    after_arguments="</tool_call>",
    between="<tool_call>",
    handover="<|observation|>",
)
GLM_LINES = replace(
    GLM,
    sign=r"</arg_key>\n<arg_value>",
    before_arguments="\n",
    arguments=TaggedSyntax("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>", after="\n"),
    between="\n<tool_call>",
    lead="\n",
)
