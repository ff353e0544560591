"""The XML of Qwen3-Coder, Qwen3.5 and later, Nemotron 3, Granite 4.2, LFM3 and Seed-OSS."""

from dataclasses import replace

from forerun.chat.tools.arguments.tagged import TaggedSyntax
from forerun.chat.tools.formats.tool_format import ToolFormat

_PARAMETERS = TaggedSyntax("<parameter=", ">", "</parameter>", after="\n", padding="\n")
_QWEN = ToolFormat(
    "qwen_xml",
    r"(?s)\A(?=.*<function=).*<tool_call>",
    "<tool_call>",
    "</tool_call>",
    start="<tool_call>\n",
    before_name="<function=",
    before_arguments=">\n",
    arguments=_PARAMETERS,
    after_arguments="</function>",
    between="\n</tool_call>\n<tool_call>\n",
    end="\n</tool_call>",
)
# Qwen3-Coder often leaves out the first tag.
_UNTAGGED = replace(
    _QWEN, opener="<function=", start="<function=", before_name="", between="<function="
)

QWEN_XML = replace(_QWEN, variants=(_UNTAGGED,))
SEED = replace(
    _QWEN,
    family="seed",
    sign="<seed:tool_call>",
    opener="<seed:tool_call>",
    closer="</seed:tool_call>",
    start="<seed:tool_call>\n",
    arguments=replace(_PARAMETERS, padding=""),
    between="\n</seed:tool_call>\n<seed:tool_call>\n",
    end="\n</seed:tool_call>",
)
