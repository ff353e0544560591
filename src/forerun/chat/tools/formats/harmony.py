"""gpt-oss: a call is a message to functions.NAME that holds JSON, and it ends the reply."""

from forerun.chat.tools.formats.tool_format import ToolFormat
from forerun.sampling.reasoning import HARMONY

GPT_OSS = ToolFormat(
    "harmony",
    r"(?s)\A(?=.*<\|channel\|>commentary).*functions\.",
    opener="",
    before_name="",
    before_arguments="",
    after_arguments="",
    is_one_a_message=True,
    handover="<|call|>",
    channels=HARMONY,
    # The template writes the first, and the model mostly the second.
    headers=(
        " to=functions.{name}<|channel|>commentary json<|message|>",
        "<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>",
        "<|channel|>commentary to=functions.{name}<|constrain|>json<|message|>",
    ),
)
