"""A model as something to converse with: chat requests in, engine requests and events out."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial

from forerun.chat.chat_request import ChatRequest
from forerun.chat.events import Event, Finish
from forerun.chat.output_parser import OutputParser
from forerun.chat.renderer import Renderer
from forerun.chat.tools.tool_choice import tool_choice
from forerun.chat.untrusted import MarkerGuard
from forerun.checkpoints.chat_template import read_template
from forerun.checkpoints.tokenizer import TooManyTokens
from forerun.config.chat import ChatConfig
from forerun.engine.input_processor import InputProcessor, RenderedPrompt
from forerun.engine.request import Request
from forerun.engine.stop_strings import StopScope
from forerun.errors import RequestError
from forerun.outputs import CompletionOutput
from forerun.sampling.params import SamplingParams
from forerun.sampling.reasoning import THINK_TAGS

# The layer sets these variables itself, or does not offer them.
_RESERVED = {
    "add_generation_prompt",
    "chat_template",
    "continue_final_message",
    "messages",
    "tools",
}


class EventStream:
    """Turns the snapshots of one choice into events."""

    def __init__(self, parser: OutputParser) -> None:
        self.reasoning_tokens = 0  # so far, without the tags
        self._parser = parser
        self._characters_read = 0

    def read(self, output: CompletionOutput) -> list[Event]:
        """The events since the last snapshot. Those of a finished one end with `Finish`."""
        parser, reason = self._parser, output.finish_reason
        events = parser.feed(output.text[self._characters_read :], reason is not None)
        self._characters_read = len(output.text)
        starts = output.text_offsets
        self.reasoning_tokens = sum(
            (len(starts) if end is None else bisect_left(starts, end)) - bisect_left(starts, start)
            for start, end in parser.reasoning_ranges
        )
        if reason == "stop" and parser.has_whole_calls:
            reason = "tool_calls"
        return [*events, Finish(reason, output.stop_reason)] if reason else events


@dataclass(frozen=True)
class PreparedChat:
    """A request for the engine, and how to read what it answers."""

    request: Request
    parser: Callable[[], OutputParser]

    def events(self) -> EventStream:
        """A new event stream, for one choice."""
        return EventStream(self.parser())


class ChatModel:
    """A model with its chat templates. Safe for several threads."""

    def __init__(self, input_processor: InputProcessor, config: ChatConfig) -> None:
        self._input_processor = input_processor
        self._tokenizer = input_processor.tokenizer
        self._config = config
        template = self._tokenizer.chat_template
        if config.chat_template:
            template = template.with_source(read_template(config.chat_template))
        for_tools = template.for_tools()
        self._plain = Renderer(template, config)
        self._with_tools = self._plain if for_tools is template else Renderer(for_tools, config)
        self.has_template = template.source is not None
        self.tool_format = self._with_tools.tool_format  # None if it is not known
        self.reasons = self._plain.reasoning_format is not None

    def prompt(self, request: ChatRequest, limit: int | None = None) -> RenderedPrompt:
        """The rendered conversation. One that is far over `limit` tokens raises TooManyTokens."""
        if not self.has_template:
            raise RequestError(
                "This model has no chat template; send plain text, as to /v1/completions, or give "
                "one with --chat-template."
            )
        variables = dict(request.variables)
        if reserved := sorted(_RESERVED & set(variables)):
            field = "chat_template_kwargs"
            raise RequestError(f"{field} cannot set {reserved[0]}; remove it.", field)
        documents = variables.pop("documents", request.documents)
        request = replace(request, documents=documents, variables=variables)
        if request.tool_choice == "none" and self._config.exclude_tools_when_tool_choice_none:
            request = replace(request, tools=())
        try:
            return self._guard.prompt(request, self._renderer(request).render, limit)
        except RecursionError:
            raise RequestError("The conversation holds JSON that is nested too deeply.") from None

    def needs_grammar(self, request: ChatRequest, params: SamplingParams) -> bool:
        """Whether `prepare` may have to compile a grammar, which can be slow."""
        tools = tool_choice(request, self.tool_format, params.structured_outputs)
        return bool(params.structured_outputs or (tools and tools.needs_grammar))

    def prepare(
        self, request: ChatRequest, params: SamplingParams, max_total_tokens: int | None = None
    ) -> PreparedChat:
        params = self._input_processor.checked(params)
        form = params.structured_outputs
        tools = tool_choice(request, self.tool_format, form)
        if request.thinking_budget is None:
            request = replace(request, thinking_budget=params.thinking_token_budget)
        try:
            context = self._input_processor.max_model_len
            prompt = self.prompt(request, None if params.truncate_prompt_tokens else context)
        except TooManyTokens as error:
            raise self._input_processor.too_long(error.count, is_exact=False) from None
        renderer = self._renderer(request)
        format = renderer.reasoning_format or THINK_TAGS
        reasoning = form.reasoning if form else None
        reasoning = reasoning or renderer.reasoning_after(prompt.text, request)
        grammars, vocabulary = self._input_processor.grammars, self._tokenizer.vocabulary
        if tools and tools.needs_grammar:
            params.structured_outputs = tools.grammar(grammars, vocabulary, reasoning, format)
        elif form:
            is_begun = request.continue_final_message and not reasoning  # and so needs no header
            name = None if is_begun else format.name
            params.structured_outputs = replace(form, reasoning=reasoning, reasoning_format=name)
        params.thinking_token_budget = request.thinking_budget
        handover = vocabulary.get(tools.format.handover) if tools else None
        if handover is not None and handover not in self._input_processor.eos_token_ids:
            params.stop_token_ids = [*(params.stop_token_ids or ()), handover]

        texts = [*(tools.format.texts if tools else ())]
        texts += format.texts if reasoning or format.has_channels else ()
        parser = partial(OutputParser, reasoning, tools, format)
        closers = [format.closer, *([tools.format.closer] if tools else [])]
        [engine_request] = self._input_processor.requests(
            [prompt._replace(cache_salt=request.cache_salt)],
            params,
            request.add_special_tokens,
            shown={vocabulary[tag] for tag in self._tags(texts) if tag in vocabulary},
            stop_scope=StopScope(parser, list(filter(None, closers))) if texts else None,
            max_total_tokens=max_total_tokens,
            reasoning=(format, reasoning == "started"),
        )
        return PreparedChat(engine_request, parser)

    def _tags(self, texts: Iterable[str]) -> set[str]:
        """The vocabulary's markers in a format's texts."""
        text = "\n".join(texts)
        return {text[start:end] for start, end in self._tokenizer.find_markers(text)}

    def _renderer(self, request: ChatRequest) -> Renderer:
        return self._with_tools if request.tools else self._plain

    @cached_property
    def _guard(self) -> MarkerGuard:
        """The guard that keeps untrusted text from becoming markers.

        An answer's text shows the tags that are parsed, and markers that are not flagged as
        special. Of those, the ones that divide turns cannot have been the model's own.
        """
        tokenizer, sample = self._tokenizer, self._plain.traits.sample()
        special = {tokenizer.piece(token) for token in tokenizer.special_ids}
        of_turns = {sample[start:end] for start, end in tokenizer.find_markers(sample)}
        shown = tokenizer.markers - special - of_turns
        format, texts = self._plain.reasoning_format or THINK_TAGS, list[str]()
        if not format.has_channels:  # whose tags also divide turns, and are in no answer's text
            texts = [*format.texts, *(self.tool_format.texts if self.tool_format else ())]
        return MarkerGuard(tokenizer, shown | self._tags(texts))
