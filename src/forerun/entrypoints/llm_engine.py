"""An engine that its caller steps."""

from typing import Any

from forerun.config.lora import LoRARequest
from forerun.config.spellings import engine_config
from forerun.engine.input_processor import Prompt
from forerun.engine.loader import load_engine
from forerun.engine.metric_reader import Metric, read_metrics
from forerun.engine.request import Request
from forerun.entrypoints.engine_args import EngineArgs
from forerun.errors import RequestError
from forerun.outputs import RequestOutput, delta_since
from forerun.sampling.params import RequestOutputKind, SamplingParams


class LLMEngine:
    """vLLM's `add_request` and `step`, for one thread at a time. It takes the options of `LLM`."""

    def __init__(self, model: Any, **options: Any) -> None:
        self._engine = load_engine(engine_config({"model": model, **options}))
        self._running: dict[str, Request] = {}
        self._last_outputs: dict[str, RequestOutput] = {}  # of the requests that ask for deltas
        self._unreported: list[Request] = []  # the rest of a step in which a request failed

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs, usage_context: Any = None) -> "LLMEngine":
        return cls(**vars(engine_args))

    def add_request(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams,
        lora_request: LoRARequest | None = None,
    ) -> None:
        if request_id in self._running:
            raise RequestError(f"The request id {request_id!r} is in use; choose another.")
        request = self._engine.input_processor.request(prompt, params)
        self._engine.adapters.attach([request], lora_request)
        request.id = request_id
        self._engine.add(request)
        self._running[request_id] = request

    def abort_request(self, request_ids: str | list[str]) -> None:
        """Aborts requests by id. An unknown id is ignored."""
        for request_id in [request_ids] if isinstance(request_ids, str) else request_ids:
            if request := self._running.pop(request_id, None):
                self._engine.abort(request)
                self._last_outputs.pop(request_id, None)

    def has_unfinished_requests(self) -> bool:
        return bool(self._running)

    def get_num_unfinished_requests(self) -> int:
        return len(self._running)

    def step(self) -> list[RequestOutput]:
        """Runs one step, and returns the outputs of the requests that it advanced.

        A request that fails raises its error, once; the others' outputs then come from the next
        call.
        """
        changed = self._unreported or self._engine.step()
        changed = [request for request in changed if self._running.get(request.id) is request]
        self._unreported = changed
        for request in changed:
            if request.error:
                self.abort_request(request.id)
                raise request.error
        self._unreported = []
        return [output for request in changed if (output := self._report(request))]

    def get_metrics(self) -> list[Metric]:
        return read_metrics(self._engine)

    def _report(self, request: Request) -> RequestOutput | None:
        kind, earlier = request.params.output_kind, self._last_outputs.pop(request.id, None)
        if request.finished:
            del self._running[request.id]
        elif kind is RequestOutputKind.FINAL_ONLY:
            return None
        output = request.output()
        if kind is not RequestOutputKind.DELTA:
            return output
        if not request.finished:
            self._last_outputs[request.id] = output
        return delta_since(earlier, output)
