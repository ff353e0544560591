"""A JSON object in tags for each call: Hermes, Qwen2.5, Qwen3, Granite 4.0 and LongCat."""

from forerun.chat.tools.formats.tool_format import ToolFormat


def _in_tags(family: str, sign: str, tag: str) -> ToolFormat:
    opener, closer = f"<{tag}>", f"</{tag}>"
    start, end = f"{opener}\n", f"\n{closer}"
    return ToolFormat(family, sign, opener, closer, start, between=f"{end}\n{start}", end=end)


# Other formats put XML within the same tags.
HERMES = _in_tags("hermes", r"(?s)\A(?!.*<invoke ).*<tool_call>", "tool_call")
LONGCAT = _in_tags("longcat", "<longcat_tool_call>", "longcat_tool_call")
