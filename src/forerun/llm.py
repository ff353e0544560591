"""The offline API."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from forerun.chat.chat_model import ChatModel
from forerun.chat.chat_request import ChatRequest
from forerun.chat.messages import read_messages, read_tool_choice, read_tools
from forerun.checkpoints.chat_template import Message
from forerun.config.chat import ChatConfig
from forerun.config.fields import options_of, unknown_name
from forerun.config.spellings import engine_config
from forerun.engine.adapter_store import WantedAdapters
from forerun.engine.input_processor import Prompt, is_token_list
from forerun.engine.loader import load_engine
from forerun.engine.metric_reader import Metric, read_metrics
from forerun.engine.request import Request
from forerun.engine.sync_client import SyncEngineClient
from forerun.errors import RequestError
from forerun.outputs import EmbeddingRequestOutput, RequestOutput
from forerun.sampling.params import PoolingParams, SamplingParams
from forerun.utils.progress import progress_bar

_Params = SamplingParams | Sequence[SamplingParams] | None
_Options = Mapping[str, Any] | None


class _Tokenizing(NamedTuple):
    """vLLM's `tokenization_kwargs`."""

    truncate_prompt_tokens: int | None = None
    add_special_tokens: bool | None = None


class LLM:
    """A loaded model. Every engine flag is a keyword here; see docs/options.md.

    Calls from several threads take turns.
    """

    def __init__(self, model: Any, tokenizer: Any = None, **options: Any) -> None:
        own = {name: options.pop(name) for name in options_of(ChatConfig) if name in options}
        self._chat_config = ChatConfig(**own)
        self._engine = load_engine(
            engine_config({"model": model, "tokenizer": tokenizer, **options})
        )
        self._engine_client = SyncEngineClient(self._engine)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt] | None = None,
        sampling_params: _Params = None,
        *,
        prompt_token_ids: Sequence[Any] | None = None,
        use_tqdm: bool = True,
        tokenization_kwargs: _Options = None,
        lora_request: WantedAdapters = None,
        priority: None = None,
    ) -> list[RequestOutput]:
        """Completes each prompt: text, token ids or a dict of either. Results keep their order."""
        _refuse(priority=priority)
        tokenizing = _tokenizing(tokenization_kwargs)
        if (prompts is None) == (prompt_token_ids is None):
            raise RequestError("Give either prompts or prompt_token_ids.")
        if prompt_token_ids is not None:
            nested = len(prompt_token_ids) > 0 and hasattr(prompt_token_ids[0], "__len__")
            batch = prompt_token_ids if nested else [prompt_token_ids]
            prompts = [{"prompt_token_ids": token_ids} for token_ids in batch]
        requests = [
            self._engine.input_processor.request(
                prompt, params, tokenizing.add_special_tokens is not False
            )
            for prompt, params in _paired(
                _listed(prompts), self._or_defaults(sampling_params), tokenizing
            )
        ]
        self._engine.adapters.attach(requests, lora_request)
        return self._complete(requests, use_tqdm)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: _Params = None,
        *,
        use_tqdm: bool = True,
        chat_template: str | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        chat_template_kwargs: _Options = None,
        chat_template_content_format: str | None = None,
        tokenization_kwargs: _Options = None,
        lora_request: WantedAdapters = None,
        mm_processor_kwargs: None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of a list of them. An answer's text is all that the
        model wrote, with any reasoning and tool calls."""
        _refuse(mm_processor_kwargs=mm_processor_kwargs)
        tokenizing = _tokenizing(tokenization_kwargs)
        own: dict[str, Any] = {
            "chat_template": chat_template,
            "chat_template_content_format": chat_template_content_format,
        }
        chat = self._chat
        if own := {name: value for name, value in own.items() if value}:
            chat = ChatModel(self._engine.input_processor, replace(self._chat_config, **own))
        options = ChatRequest(
            [],
            read_tools(tools),
            variables=chat_template_kwargs or {},
            continue_final_message=continue_final_message,
            add_generation_prompt=add_generation_prompt,
            add_special_tokens=bool(tokenizing.add_special_tokens),
            parses_calls=False,
            **read_tool_choice(tool_choice),
        )
        is_many = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list)
        conversations = list(map(read_messages, messages if is_many else [messages]))
        requests = [
            chat.prepare(replace(options, messages=conversation), params).request
            for conversation, params in _paired(
                conversations, self._or_defaults(sampling_params), tokenizing
            )
        ]
        self._engine.adapters.attach(requests, lora_request)
        return self._complete(requests, use_tqdm)

    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: _Options = None,
        lora_request: WantedAdapters = None,
    ) -> list[EmbeddingRequestOutput]:
        """Computes an embedding of each prompt. Needs `task="embed"`."""
        keep, adds_special = _tokenizing(tokenization_kwargs)
        keep = keep if truncate_prompt_tokens is None else truncate_prompt_tokens
        tokenizing = _Tokenizing(keep)
        requests = []
        for prompt, own in _paired(_listed(prompts), pooling_params or PoolingParams(), tokenizing):
            requests += self._engine.input_processor.embedding_requests(
                [prompt], own.truncate_prompt_tokens, adds_special is not False, own.dimensions
            )
        self._engine.adapters.attach(requests, lora_request)
        self._run(requests, "Embedding", use_tqdm)
        return [request.embedding_output() for request in requests]

    def get_tokenizer(self) -> Any:
        """The model's tokenizer, as transformers loads it."""
        return self._engine.tokenizer.as_transformers()

    def get_default_sampling_params(self) -> SamplingParams:
        """What the model's generation config recommends."""
        return SamplingParams(**self._engine.input_processor.model_defaults())

    def get_metrics(self) -> list[Metric]:
        """The engine's counters, under vLLM's names."""
        return read_metrics(self._engine)

    def reset_prefix_cache(self) -> bool:
        """Forgets all prefixes, with this model's in `prefix_cache_dir`. Says if that worked."""
        return self._engine_client.reset()

    @cached_property
    def _chat(self) -> ChatModel:
        return ChatModel(self._engine.input_processor, self._chat_config)

    def _or_defaults(self, params: _Params) -> _Params:
        return self.get_default_sampling_params() if params is None else params

    def _complete(self, requests: list[Request], shows_progress: bool) -> list[RequestOutput]:
        self._run(requests, "Generating", shows_progress)
        return [request.output() for request in requests]

    def _run(self, requests: list[Request], label: str, shows_progress: bool) -> None:
        with progress_bar(label, len(requests), bool(shows_progress)) as advance:
            self._engine_client.run(
                requests, lambda changed: advance(sum(each.finished for each in changed))
            )


def _refuse(**unsupported: Any) -> None:
    for name, value in unsupported.items():
        if value is not None:
            raise RequestError(f"{name} is not supported by forerun; leave it out.")


def _tokenizing(given: _Options) -> _Tokenizing:
    for name in given or ():
        if name not in _Tokenizing._fields:
            raise unknown_name("key of tokenization_kwargs", name, _Tokenizing._fields)
    return _Tokenizing(**given or {})


def _paired(prompts: list[Any], params: Any, tokenizing: _Tokenizing) -> list[tuple[Any, Any]]:
    """Each prompt with its options, of which there is one set for all or one for each."""
    each = params if isinstance(params, Sequence) else [params] * len(prompts)
    if len(each) != len(prompts):
        raise RequestError(
            f"There are {len(prompts)} prompts and {len(each)} sampling_params or pooling_params; "
            "give one for all, or one for each."
        )
    if (keep := tokenizing.truncate_prompt_tokens) is not None:
        each = [replace(own, truncate_prompt_tokens=keep) for own in each]
    return list(zip(prompts, each, strict=True))


def _listed(prompts: Any) -> list[Any]:
    is_one = isinstance(prompts, str | Mapping) or not hasattr(prompts, "__iter__")
    return [prompts] if is_one or is_token_list(prompts) else list(prompts)
