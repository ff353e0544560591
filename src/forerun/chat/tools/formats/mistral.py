"""Mistral: a JSON list, or since Small 3.2 a name and its JSON arguments for each call."""

import hashlib
import re
from dataclasses import replace

from forerun.chat.chat_request import PastCall
from forerun.chat.tools.formats.tool_format import ToolFormat, json_list

_OPENER = "[TOOL_CALLS]"


def _nine_characters(call: PastCall, number: int) -> str:
    """The templates refuse an id of any other length."""
    given = call.id or str(number)
    if re.fullmatch("[0-9A-Za-z]{9}", given):
        return given
    return hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]


_LIST = json_list("mistral", r"\[TOOL_CALLS\]", _OPENER)
_NAMED = ToolFormat(
    "mistral",
    r"\[CALL_ID\]",
    _OPENER,
    start=_OPENER,
    before_name="",
    before_id="[CALL_ID]",
    before_arguments="[ARGS]",
    after_arguments="",
    between=_OPENER,
)
_VARIANTS = (_LIST, _NAMED, replace(_NAMED, before_arguments=""))

MISTRAL = replace(_LIST, past_id=_nine_characters, variants=_VARIANTS)
MISTRAL_IDS = replace(_NAMED, past_id=_nine_characters, variants=_VARIANTS)
MISTRAL_ARGS = replace(MISTRAL_IDS, sign=r"\[ARGS\]", before_id="")
