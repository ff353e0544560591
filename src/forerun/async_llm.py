"""The asyncio API."""

import asyncio
import math
import weakref
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from typing import Any

from forerun.config.lora import LoRARequest
from forerun.config.spellings import engine_config
from forerun.engine.async_client import AsyncEngineClient
from forerun.engine.input_processor import Prompt
from forerun.engine.loader import load_engine
from forerun.engine.metric_reader import Metric, read_metrics
from forerun.engine.request import Request
from forerun.errors import RequestError
from forerun.outputs import EmbeddingRequestOutput, RequestOutput, delta_since
from forerun.sampling.params import RequestOutputKind, SamplingParams


class AsyncLLM:
    """A loaded model that batches concurrent requests. It takes the same options as `LLM`.

    The model runs on a thread of its own, and prompts are tokenized off the event loop.
    """

    def __init__(self, model: Any, tokenizer: Any = None, **options: Any) -> None:
        engine = load_engine(engine_config({"model": model, "tokenizer": tokenizer, **options}))
        engine.input_processor.grammars.prepare()
        self._client = AsyncEngineClient(engine)
        self._engine = engine
        self._input_processor = engine.input_processor
        self._running: dict[str, Request] = {}
        # A thread that is inside a kernel must not outlive the interpreter.
        weakref.finalize(self, self._client.stop)

    @classmethod
    def from_engine_args(
        cls, engine_args: Any, start_engine_loop: bool = True, usage_context: Any = None
    ) -> "AsyncLLM":
        """Builds an `AsyncLLM` from an `AsyncEngineArgs`.

        The loop always starts, and no usage is reported.
        """
        return cls(**vars(engine_args))

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields outputs as the answer grows; `output_kind` says what they hold. A slow reader
        gets fewer outputs, and misses nothing.

        Closing the generator, or cancelling the task that awaits it, aborts the request.
        """
        if priority:
            raise RequestError("priority is not supported by forerun; leave it out.")
        if sampling_params is None:
            sampling_params = SamplingParams(**self._input_processor.model_defaults())
        request = await asyncio.to_thread(self._input_processor.request, prompt, sampling_params)
        await self._attach(request, lora_request)
        request.id = request_id or request.id
        if self._running.setdefault(request.id, request) is not request:
            raise RequestError(f"The request id {request.id!r} is in use; choose another.")
        kind, earlier = request.params.output_kind, None
        interval = math.inf if kind is RequestOutputKind.FINAL_ONLY else 0.0
        try:
            async with aclosing(self._client.stream([request], interval)) as updates:
                async for update in updates:
                    output = update[0]
                    if output.finished:  # a caller that stops here may reuse the id at once
                        self._forget(request)
                    yield (
                        delta_since(earlier, output) if kind is RequestOutputKind.DELTA else output
                    )
                    earlier = output
        finally:
            self._forget(request)

    async def _attach(self, request: Request, wanted: LoRARequest | None) -> None:
        if wanted is not None:
            await asyncio.to_thread(self._engine.adapters.attach, [request], wanted)

    def _forget(self, request: Request) -> None:
        if self._running.get(request.id) is request:
            del self._running[request.id]

    async def embed(
        self, prompt: Prompt, *, lora_request: LoRARequest | None = None
    ) -> EmbeddingRequestOutput:
        """Computes one prompt's embedding. Needs `task="embed"`."""
        (request,) = await asyncio.to_thread(self._input_processor.embedding_requests, [prompt])
        await self._attach(request, lora_request)
        await self._client.complete([request])
        return request.embedding_output()

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Aborts requests by id.

        Each one's last output has the finish reason "abort". An unknown id is ignored.
        """
        ids = [request_id] if isinstance(request_id, str) else request_id
        self._client.abort([self._running[each] for each in ids if each in self._running])

    async def check_health(self, stall_seconds: float = 120.0) -> None:
        """Raises `EngineError` if the loop has ended, or has been in one step for so long."""
        self._client.check_health(stall_seconds)

    def get_tokenizer(self) -> Any:
        """The model's tokenizer, as transformers loads it."""
        return self._engine.tokenizer.as_transformers()

    def get_metrics(self) -> list[Metric]:
        """The engine's counters since it started."""
        return read_metrics(self._engine)

    def shutdown(self) -> None:
        """Stops the engine after the step in progress. Unfinished requests raise `EngineError`."""
        self._client.stop()
