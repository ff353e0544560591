"""LLM inference built around speculative decoding.

The names in `__all__` are the public API. Everything else may change between releases.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from forerun.async_llm import AsyncLLM
    from forerun.errors import EngineError, ForerunError
    from forerun.llm import LLM
    from forerun.outputs import CompletionOutput, Logprob, RequestOutput, SpecDecodeMetrics
    from forerun.sampling.params import SamplingParams
    from forerun.sampling.structured import StructuredOutputsParams
    from forerun.speculation.draft import Draft
    from forerun.speculation.drafter import Drafter

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "AsyncLLM",
    "CompletionOutput",
    "Draft",
    "Drafter",
    "EngineError",
    "ForerunError",
    "Logprob",
    "RequestOutput",
    "SamplingParams",
    "SpecDecodeMetrics",
    "StructuredOutputsParams",
]

# Imported on first use, so that the command's --help does not wait for numpy.
_HOMES = {
    "LLM": "llm",
    "AsyncLLM": "async_llm",
    "CompletionOutput": "outputs",
    "Draft": "speculation.draft",
    "Drafter": "speculation.drafter",
    "EngineError": "errors",
    "ForerunError": "errors",
    "Logprob": "outputs",
    "RequestOutput": "outputs",
    "SamplingParams": "sampling.params",
    "SpecDecodeMetrics": "outputs",
    "StructuredOutputsParams": "sampling.structured",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'forerun' has no attribute {name!r}")
    return getattr(import_module(f"forerun.{_HOMES[name]}"), name)
