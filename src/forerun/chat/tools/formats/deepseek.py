"""DeepSeek: JSON between tokens in V3, R1 and V3.1, and the tags of DSML in V3.2 and V4."""

# ruff: noqa: RUF001

from dataclasses import replace

from forerun.chat.tools.arguments.tagged import TaggedSyntax
from forerun.chat.tools.formats.tool_format import ToolFormat

DEEPSEEK_V31 = ToolFormat(
    "deepseek_v31",
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁calls▁end｜>",
    start="<｜tool▁calls▁begin｜>",
    before_name="<｜tool▁call▁begin｜>",
    before_arguments="<｜tool▁sep｜>",
    after_arguments="<｜tool▁call▁end｜>",
    end="<｜tool▁calls▁end｜>",
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V31,
    family="deepseek_v3",
    sign="<｜tool▁sep｜>.{0,80}\n?```json",
    before_name="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    before_arguments="\n```json\n",
    after_arguments="\n```<｜tool▁call▁end｜>",
    between="\n",
)


def _dsml(block: str) -> ToolFormat:
    opener, closer = f"<｜DSML｜{block}>", f"</｜DSML｜{block}>"
    return ToolFormat(
        "dsml",
        opener,
        opener,
        closer,
        start=f"{opener}\n",
        before_name='<｜DSML｜invoke name="',
        before_arguments='">\n',
        arguments=TaggedSyntax(
            '<｜DSML｜parameter name="',
            '" string="true">',
            "</｜DSML｜parameter>",
            after="\n",
            before_json='" string="false">',
        ),
        after_arguments="</｜DSML｜invoke>",
        between="\n",
        end=f"\n{closer}",
        lead="\n\n",
    )


DEEPSEEK_V32, DEEPSEEK_V4 = _dsml("function_calls"), _dsml("tool_calls")
