"""All tool formats, and which of them a chat template teaches."""

import re

from forerun.chat.tools.formats.deepseek import DEEPSEEK_V3, DEEPSEEK_V4, DEEPSEEK_V31, DEEPSEEK_V32
from forerun.chat.tools.formats.gemma import FUNCTION_GEMMA, GEMMA4
from forerun.chat.tools.formats.glm import GLM, GLM_LINES
from forerun.chat.tools.formats.harmony import GPT_OSS
from forerun.chat.tools.formats.hermes import HERMES, LONGCAT
from forerun.chat.tools.formats.invoke import MINIMAX, MUSE
from forerun.chat.tools.formats.json_lists import COHERE, GRANITE, JAMBA, NEMOTRON, PHI
from forerun.chat.tools.formats.kimi import KIMI
from forerun.chat.tools.formats.llama import LLAMA
from forerun.chat.tools.formats.mistral import MISTRAL, MISTRAL_ARGS, MISTRAL_IDS
from forerun.chat.tools.formats.pythonic import LFM, OLMO, PYTHONIC
from forerun.chat.tools.formats.qwen_xml import QWEN_XML, SEED
from forerun.chat.tools.formats.tool_format import ToolFormat
from forerun.config.parser_names import TOOL_PARSERS

# A format stands before any other whose sign its templates also hold.
TOOL_FORMATS = (
    *(MISTRAL_IDS, MISTRAL_ARGS, MISTRAL, GPT_OSS, MUSE, GEMMA4, FUNCTION_GEMMA, KIMI, MINIMAX),
    *(DEEPSEEK_V32, DEEPSEEK_V4, DEEPSEEK_V3, DEEPSEEK_V31, SEED, QWEN_XML, GLM_LINES, GLM),
    *(LONGCAT, GRANITE, JAMBA, HERMES, LFM, NEMOTRON, COHERE, OLMO, PHI, PYTHONIC, LLAMA),
)


def find_tool_format(text: str, parser: str | None) -> ToolFormat | None:
    """The format whose sign is in a template's text, among those that `parser` names, if given.

    A parser whose formats have no sign there stands for the last of them.
    """
    named = [format for format in TOOL_FORMATS if parser and format.family == TOOL_PARSERS[parser]]
    found = (format for format in named or TOOL_FORMATS if re.search(format.sign, text))
    return next(found, named[-1] if named else None)
