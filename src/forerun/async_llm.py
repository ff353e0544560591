"""The asyncio API."""

import asyncio
import weakref
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from forerun.config.spellings import engine_config
from forerun.engine.async_client import AsyncEngineClient
from forerun.engine.input_processor import Prompt
from forerun.engine.loader import load_engine
from forerun.engine.request import Request
from forerun.errors import RequestError
from forerun.outputs import EmbeddingRequestOutput, RequestOutput
from forerun.sampling.params import SamplingParams


class AsyncLLM:
    """A loaded model that batches concurrent requests. It takes the same options as `LLM`.

    The model runs on a thread of its own, and prompts are tokenized off the event loop.
    """

    def __init__(self, model: Any, tokenizer: Any = None, **options: Any) -> None:
        engine = load_engine(engine_config({"model": model, "tokenizer": tokenizer, **options}))
        engine.input_processor.grammars.prepare()
        self.engine_client = AsyncEngineClient(
            engine
        )  # for forerun's server; not a public interface
        self._input_processor = engine.input_processor
        self._running: dict[str, Request] = {}
        # A thread that is inside a kernel must not outlive the interpreter.
        weakref.finalize(self, self.engine_client.stop)

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields the whole output so far whenever it grows. A slow reader skips to the latest.

        Closing the generator, or cancelling the task that awaits it, aborts the request.
        """
        if sampling_params is None:
            sampling_params = SamplingParams(**self._input_processor.model_defaults())
        request = await asyncio.to_thread(self._input_processor.request, prompt, sampling_params)
        request.id = request_id or request.id
        if self._running.setdefault(request.id, request) is not request:
            raise RequestError(f"The request id {request.id!r} is in use; choose another.")
        try:
            async with aclosing(self.engine_client.stream([request])) as updates:
                async for news in updates:
                    yield news[0]
        finally:
            del self._running[request.id]

    async def embed(self, prompt: Prompt) -> EmbeddingRequestOutput:
        """Needs `task="embed"`."""
        (request,) = await asyncio.to_thread(self._input_processor.embedding_requests, [prompt])
        await self.engine_client.complete([request])
        return request.embedding_output()

    async def abort(self, request_id: str) -> None:
        """The request's last output has the finish reason "abort". An unknown id is ignored."""
        if request := self._running.get(request_id):
            self.engine_client.abort([request])

    async def check_health(self, stall_seconds: float = 120.0) -> None:
        """Raises `EngineError` if the loop has ended, or has been in one step for so long."""
        self.engine_client.check_health(stall_seconds)

    def get_tokenizer(self) -> Any:
        """The model's tokenizer, as transformers loads it."""
        return self._input_processor.tokenizer.as_transformers()

    def shutdown(self) -> None:
        """Waits for the step in progress. Unfinished requests raise `EngineError`."""
        self.engine_client.stop()
