"""An answer's blocks as output items, with the events that build each in a stream."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress

import pydantic_core

from forerun.chat.chat_request import Json
from forerun.server.protocols.answer_call import AnswerBlock, packed_reasoning
from forerun.server.protocols.responses.decoder import item_id
from forerun.server.protocols.responses.items import output_text
from forerun.server.protocols.responses.toolset import CUSTOM_INPUT, ToolOrigin


class OutputItem(ABC):
    """One item of a response's output. Its events are not numbered yet."""

    id_prefix: str

    def __init__(self, block: AnswerBlock, response_id: str) -> None:
        self.block = block
        self.id = item_id(self.id_prefix, response_id, block.index)
        self.status = "in_progress"

    @abstractmethod
    def fields(self) -> Json:
        """The item so far, without its id and status."""

    @abstractmethod
    def extend(self, text: str) -> Iterator[Json]:
        """The events for text that has just been added to the block."""

    @abstractmethod
    def closing(self) -> Iterator[Json]:
        """The events that repeat the whole text."""

    def shown(self) -> Json:
        return {"id": self.id, "status": self.status} | self.fields()

    def begin(self) -> Iterator[Json]:
        yield self._item_event("added", self.shown())

    def end(self) -> Iterator[Json]:
        self.status = "incomplete" if self.block.is_cut_off else "completed"
        yield from self.closing()
        yield self._item_event("done", self.shown())

    def _item_event(self, stage: str, item: Json) -> Json:
        kind = f"response.output_item.{stage}"
        return {"type": kind, "output_index": self.block.index, "item": item}

    def _event(self, kind: str, **fields: object) -> Json:
        place = {"item_id": self.id, "output_index": self.block.index}
        return {"type": f"response.{kind}", **place, **fields}


class _ContentItem(OutputItem):
    """An item whose text is its one content part."""

    @abstractmethod
    def part(self) -> Json: ...

    def begin(self) -> Iterator[Json]:
        yield self._item_event("added", self.shown() | {"content": []})
        yield self._event("content_part.added", content_index=0, part=self.part())


class ReasoningItem(_ContentItem):
    """The model's reasoning. If `is_packed`, also in the field that every client sends back."""

    id_prefix = "rs"
    is_packed = False

    def part(self) -> Json:
        return {"type": "reasoning_text", "text": self.block.text}

    def fields(self) -> Json:
        fields = {"type": "reasoning", "summary": [], "content": [self.part()]}
        if self.is_packed and self.status != "in_progress":
            fields["encrypted_content"] = packed_reasoning(self.block.text)
        return fields

    def extend(self, text: str) -> Iterator[Json]:
        yield self._event("reasoning_text.delta", content_index=0, delta=text)

    def closing(self) -> Iterator[Json]:
        yield self._event("reasoning_text.done", content_index=0, text=self.block.text)
        yield self._event("content_part.done", content_index=0, part=self.part())


class MessageItem(_ContentItem):
    """Text for the user. Add its tokens' `logprobs` before the text that they spell."""

    id_prefix = "msg"

    def __init__(self, block: AnswerBlock, response_id: str) -> None:
        super().__init__(block, response_id)
        self.logprobs: list[Json] = []
        self._sent_logprobs = 0

    def part(self) -> Json:
        return output_text(self.block.text) | {"logprobs": [*self.logprobs]}

    def fields(self) -> Json:
        return {"type": "message", "role": "assistant", "content": [self.part()]}

    def extend(self, text: str) -> Iterator[Json]:
        new, self._sent_logprobs = self.logprobs[self._sent_logprobs :], len(self.logprobs)
        yield self._event("output_text.delta", content_index=0, delta=text, logprobs=new)

    def closing(self) -> Iterator[Json]:
        text = self.block.text
        yield self._event("output_text.done", content_index=0, text=text, logprobs=self.logprobs)
        yield self._event("content_part.done", content_index=0, part=self.part())


class FunctionCallItem(OutputItem):
    """A call of a function, under the name and namespace that the client gave it."""

    id_prefix = "fc"

    def __init__(self, block: AnswerBlock, response_id: str, origin: ToolOrigin) -> None:
        super().__init__(block, response_id)
        namespace = {"namespace": origin.namespace} if origin.namespace else {}
        self._call = {"call_id": block.call_id, "name": origin.name, **namespace}

    def fields(self) -> Json:
        return {"type": "function_call", **self._call, "arguments": self.block.text}

    def extend(self, text: str) -> Iterator[Json]:
        yield self._event("function_call_arguments.delta", delta=text)

    def closing(self) -> Iterator[Json]:
        name, text = self._call["name"], self.block.text
        yield self._event("function_call_arguments.done", name=name, arguments=text)


class CustomCallItem(FunctionCallItem):
    """A call of a custom tool, whose text is taken out of the JSON that the model writes."""

    id_prefix = "ctc"
    _input = ""  # as far as it has been sent

    def fields(self) -> Json:
        return {"type": "custom_tool_call", **self._call, "input": self._input}

    def extend(self, text: str) -> Iterator[Json]:
        with suppress(ValueError):
            arguments = pydantic_core.from_json(self.block.text, allow_partial="trailing-strings")
            if isinstance(arguments, dict):
                yield from self._grow_to(arguments.get(CUSTOM_INPUT))

    def closing(self) -> Iterator[Json]:
        arguments = self.block.arguments()
        if arguments and not isinstance(arguments.get(CUSTOM_INPUT), str):
            # The model has named the argument itself, or written several.
            first, *others = arguments.values()
            is_text = isinstance(first, str) and not others
            yield from self._grow_to(first if is_text else self.block.text)
        yield self._event("custom_tool_call_input.done", input=self._input)

    def _grow_to(self, text: object) -> Iterator[Json]:
        if isinstance(text, str) and text != self._input and text.startswith(self._input):
            delta, self._input = text[len(self._input) :], text
            yield self._event("custom_tool_call_input.delta", delta=delta)


class ToolSearchItem(FunctionCallItem):
    """A search for more tools, which the client runs. The protocol does not stream its query."""

    id_prefix = "tsc"

    def fields(self) -> Json:
        call = {"call_id": self.block.call_id, "arguments": self.block.arguments() or {}}
        return {"type": "tool_search_call", "execution": "client", **call}

    def extend(self, text: str) -> Iterator[Json]:
        return iter(())

    def closing(self) -> Iterator[Json]:
        return iter(())


# By the kind of a call's `ToolOrigin`.
CALL_ITEMS = {"function": FunctionCallItem, "custom": CustomCallItem, "tool_search": ToolSearchItem}
