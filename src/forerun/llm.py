"""The offline API."""

from collections.abc import Mapping, Sequence
from typing import Any

from forerun.checkpoints.chat_template import Message
from forerun.config.spellings import engine_config
from forerun.engine.input_processor import Prompt
from forerun.engine.loader import load_engine
from forerun.engine.request import Request
from forerun.engine.sync_client import SyncEngineClient
from forerun.errors import RequestError
from forerun.outputs import EmbeddingRequestOutput, RequestOutput
from forerun.sampling.params import SamplingParams
from forerun.utils.progress import progress_bar

_Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A loaded model. Every engine flag is a keyword here; see docs/options.md.

    Calls from several threads take turns.
    """

    def __init__(self, model: Any, tokenizer: Any = None, **options: Any) -> None:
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
    ) -> list[RequestOutput]:
        """Completes each prompt: text, or {"prompt_token_ids": [...]}. Results keep their order."""
        if (prompts is None) == (prompt_token_ids is None):
            raise RequestError("Give either prompts or prompt_token_ids.")
        if prompt_token_ids is not None:
            nested = len(prompt_token_ids) > 0 and hasattr(prompt_token_ids[0], "__len__")
            batch = prompt_token_ids if nested else [prompt_token_ids]
            prompts = [{"prompt_token_ids": token_ids} for token_ids in batch]
        return self._complete(_listed(prompts), sampling_params, use_tqdm, add_special_tokens=True)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: _Params = None,
        *,
        use_tqdm: bool = True,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of a list of them."""
        is_many = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list)
        conversations: Sequence[Any] = messages if is_many else [messages]
        prompts: list[Prompt] = [
            self._engine.input_processor.tokenizer.chat_template.render(
                conversation,
                source=chat_template,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                variables={"tools": tools, **(chat_template_kwargs or {})},
            )
            for conversation in conversations
        ]
        # The template has already placed the special tokens.
        return self._complete(prompts, sampling_params, use_tqdm, add_special_tokens=False)

    def embed(
        self, prompts: Prompt | Sequence[Prompt], *, use_tqdm: bool = True
    ) -> list[EmbeddingRequestOutput]:
        """Needs `task="embed"`."""
        requests = self._engine.input_processor.embedding_requests(_listed(prompts))
        self._run(requests, "Embedding", use_tqdm)
        return [request.embedding_output() for request in requests]

    def get_tokenizer(self) -> Any:
        """The model's tokenizer, as transformers loads it."""
        return self._engine.input_processor.tokenizer.as_transformers()

    def get_default_sampling_params(self) -> SamplingParams:
        """What the model's generation config recommends."""
        return SamplingParams(**self._engine.input_processor.model_defaults())

    def reset_prefix_cache(self) -> bool:
        self._engine_client.reset()
        return True

    def _complete(
        self, prompts: list[Prompt], params: _Params, shows_progress: bool, add_special_tokens: bool
    ) -> list[RequestOutput]:
        if params is None:
            params = self.get_default_sampling_params()
        each = params if isinstance(params, Sequence) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise RequestError(
                f"There are {len(prompts)} prompts and {len(each)} sampling_params; give one for "
                "all, or one for each."
            )
        requests = [
            self._engine.input_processor.request(prompt, own, add_special_tokens)
            for prompt, own in zip(prompts, each, strict=True)
        ]
        self._run(requests, "Generating", shows_progress)
        return [request.output() for request in requests]

    def _run(self, requests: list[Request], label: str, shows_progress: bool) -> None:
        with progress_bar(label, len(requests), shows_progress) as advance:
            self._engine_client.run(
                requests, lambda news: advance(sum(each.finished for each in news))
            )


def _listed(prompts: Any) -> list[Any]:
    is_one = isinstance(prompts, str | Mapping) or not hasattr(prompts, "__iter__")
    return [prompts] if is_one else list(prompts)
