"""The ways in which models set their reasoning apart from their answer."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class ReasoningFormat:
    """The texts around a model's reasoning."""

    name: str
    opener: str
    closer: str
    sign: str = ""  # a regex that finds the format in a chat template, if its tags do not
    blanks: str = ""  # within and after an empty reasoning
    answer_tags: tuple[str, ...] = ()  # the opening and closing tag that an answer may stand in
    # Set if a reply is a series of messages with headers. `opener` is then a header, `closer` ends
    # any message, and `next_message` comes before the next header.
    next_message: str = ""
    answer_header: str = ""
    efforts: tuple[str, ...] = ()  # the only ones that the model knows, from the highest

    @property
    def has_channels(self) -> bool:
        return bool(self.next_message)

    @property
    def empty(self) -> str:
        """The text after which a model answers at once."""
        return f"{self.opener}{self.blanks}{self.closer}{self.blanks}{self.next_message}"

    @property
    def texts(self) -> tuple[str, ...]:
        """Its fixed texts, in which a vocabulary may have special tokens."""
        return self.opener, self.closer, self.next_message, self.answer_header, *self.answer_tags

    def is_in(self, template: str) -> bool:
        if self.sign:
            return bool(re.search(self.sign, template))
        return self.opener in template or self.closer in template


THINK_TAGS = ReasoningFormat("think", "<think>", "</think>", blanks="\n\n")
HARMONY = ReasoningFormat(
    "harmony",
    "<|channel|>analysis<|message|>",
    "<|end|>",
    sign=r"<\|channel\|>analysis",
    next_message="<|start|>assistant",
    answer_header="<|channel|>final<|message|>",
    efforts=("high", "medium", "low"),
)
MUSE_CHANNELS = ReasoningFormat(
    "muse",
    " to=self<|message|>",
    "<|eom|>",
    sign=r"to=self<\|message\|>",
    next_message="<|start|>assistant",
    answer_header=" to=user<|message|>",
)
# In the order in which a template is searched for them.
REASONING_FORMATS = {
    format.name: format
    for format in (
        HARMONY,
        MUSE_CHANNELS,
        ReasoningFormat("gemma4", "<|channel>thought\n", "<channel|>"),
        ReasoningFormat("mistral", "[THINK]", "[/THINK]"),
        ReasoningFormat("seed", "<seed:think>", "</seed:think>"),
        ReasoningFormat("minimax_m3", "<mm:think>", "</mm:think>"),
        ReasoningFormat(
            "cohere",
            "<|START_THINKING|>",
            "<|END_THINKING|>",
            answer_tags=("<|START_RESPONSE|>", "<|END_RESPONSE|>"),
        ),
        ReasoningFormat("granite", "Here is my thought process:", "Here is my response:"),
        ReasoningFormat(
            "granite_tags",
            "<think>",
            "</think>",
            sign="<think></think>.*<response></response>",
            answer_tags=("<response>", "</response>"),
        ),
        THINK_TAGS,
    )
}


def reasoning_format(template: str, name: str | None) -> ReasoningFormat | None:
    """The format of this name, or else the template's. The template may have a later variant."""
    found = next((each for each in REASONING_FORMATS.values() if each.is_in(template)), None)
    return found if not name or (found and found.name.startswith(name)) else REASONING_FORMATS[name]
