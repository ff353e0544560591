"""The description of a tool format, from which its parser, its writer and its grammar follow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from forerun.chat.chat_request import PastCall
from forerun.chat.tools.arguments.literal import JSON
from forerun.chat.tools.arguments.syntax import ArgumentSyntax
from forerun.sampling.reasoning import ReasoningFormat


@dataclass(frozen=True)
class ToolFormat:
    """How a model writes calls.

    The calls of one answer are `start`, calls with `between` them, and `end`. One call is
    `before_name`, the name, `before_arguments`, the arguments, and `after_arguments`. By default
    a call is a JSON object.
    """

    family: str  # what --tool-call-parser chooses; within a family, the template decides
    sign: str  # a regex that finds the format in a chat template, or in what that renders
    opener: str  # the text that announces calls
    closer: str = ""
    start: str = ""
    before_name: str = '{"name": "'
    before_arguments: str = '", "arguments": '
    arguments: ArgumentSyntax = JSON
    after_arguments: str = "}"
    between: str = ""
    end: str = ""
    lead: str = ""  # blanks that the template puts before `start`
    before_id: str = ""  # after the name, the model may write this and an id
    # The id that the template needs for an earlier call, from the call and its number.
    past_id: Callable[[PastCall, int], str] | None = None
    # The opener may be left out, and so only a whole answer can be a call.
    is_bare: bool = False
    is_one_a_message: bool = False  # the template shows no more
    handover: str = ""  # the token at which the model waits for results
    # If each call is a message of its own: the kind of reply, and the headers with {name} in them.
    # Without an opener, such a message holds only the arguments.
    channels: ReasoningFormat | None = None
    headers: tuple[str, ...] = ()
    variants: tuple["ToolFormat", ...] = ()  # other ways that are read, but never enforced

    @property
    def is_json_object(self) -> bool:
        return self.before_name.startswith("{")

    @property
    def texts(self) -> tuple[str, ...]:
        """Its fixed texts, in which a vocabulary may have special tokens."""
        around = self.opener, self.start, self.between, self.end
        within = self.before_name, self.before_id, self.before_arguments, self.after_arguments
        others = (text for variant in self.variants for text in variant.texts)
        return *around, *within, *self.headers, *self.arguments.texts, *others

    def heads(self, name: str) -> list[str]:
        """The texts that can open a message that calls this function, up to its arguments."""
        body = self.start + self.before_name + name + self.before_arguments if self.opener else ""
        return [header.replace("{name}", name) + body for header in self.headers]

    def written(self, calls: Sequence[PastCall]) -> str:
        """The calls as the model writes them."""
        tails = [self.arguments.written(call.arguments) + self.after_arguments for call in calls]
        named = list(zip((call.name for call in calls), tails, strict=True))
        if self.channels:
            between = self.channels.closer + self.channels.next_message
            return between.join(self.heads(name)[0] + tail + self.end for name, tail in named)
        texts = (self.before_name + name + self.before_arguments + tail for name, tail in named)
        return self.start + self.between.join(texts) + self.end


def json_list(family: str, sign: str, opener: str, closer: str = "") -> ToolFormat:
    """The format in which a JSON list of calls follows a tag."""
    return ToolFormat(family, sign, opener, closer, f"{opener}[", between=", ", end=f"]{closer}")
