"""Tags named invoke and parameter: MiniMax-M2, and Muse, which gives each call a message."""

from dataclasses import replace

from forerun.chat.tools.arguments.tagged import TaggedSyntax
from forerun.chat.tools.formats.tool_format import ToolFormat
from forerun.sampling.reasoning import MUSE_CHANNELS


def _invoke(family: str, block: str, prefix: str) -> ToolFormat:
    opener, closer = f"<{block}>", f"</{block}>"
    return ToolFormat(
        family,
        opener,
        opener,
        closer,
        start=f"{opener}\n",
        before_name=f'<{prefix}invoke name="',
        before_arguments='">\n',
        arguments=TaggedSyntax(f'<{prefix}parameter name="', '">', f"</{prefix}parameter>", "\n"),
        after_arguments=f"</{prefix}invoke>",
        between="\n",
        end=f"\n{closer}",
    )


MINIMAX = replace(_invoke("minimax", "minimax:tool_call", ""), lead="\n")
MUSE = replace(
    _invoke("muse", "atem:function_calls", "atem:"),
    channels=MUSE_CHANNELS,
    headers=(" to={name}<|message|>",),
)
