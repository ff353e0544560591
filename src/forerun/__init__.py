"""LLM inference built around speculative decoding.

The names in `__all__` are the public API. Everything else may change between releases.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from forerun.entrypoints import module_paths

if TYPE_CHECKING:
    from forerun.async_llm import AsyncLLM
    from forerun.config.lora import LoRARequest
    from forerun.entrypoints.engine_args import AsyncEngineArgs, EngineArgs
    from forerun.entrypoints.llm_engine import LLMEngine
    from forerun.entrypoints.prompt_types import PromptType, TextPrompt, TokensPrompt
    from forerun.errors import EngineError, ForerunError
    from forerun.llm import LLM
    from forerun.outputs import (
        CompletionOutput,
        EmbeddingOutput,
        EmbeddingRequestOutput,
        Logprob,
        RequestOutput,
        SpecDecodeMetrics,
    )
    from forerun.sampling.params import PoolingParams, RequestOutputKind, SamplingParams
    from forerun.sampling.structured import StructuredOutputsParams
    from forerun.speculation.draft import Draft
    from forerun.speculation.drafter import Drafter

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "CompletionOutput",
    "Draft",
    "Drafter",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "EngineError",
    "ForerunError",
    "LLMEngine",
    "LoRARequest",
    "Logprob",
    "PoolingParams",
    "PromptType",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "SpecDecodeMetrics",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]

# Imported on first use, so that the command's --help does not wait for numpy.
_NAMES_BY_HOME = {
    "async_llm": "AsyncLLM",
    "config.lora": "LoRARequest",
    "entrypoints.engine_args": "AsyncEngineArgs EngineArgs",
    "entrypoints.llm_engine": "LLMEngine",
    "entrypoints.prompt_types": "PromptType TextPrompt TokensPrompt",
    "errors": "EngineError ForerunError",
    "llm": "LLM",
    "outputs": "CompletionOutput EmbeddingOutput EmbeddingRequestOutput Logprob RequestOutput "
    "SpecDecodeMetrics",
    "sampling.params": "PoolingParams RequestOutputKind SamplingParams",
    "sampling.structured": "StructuredOutputsParams",
    "speculation.draft": "Draft",
    "speculation.drafter": "Drafter",
}


def __getattr__(name: str) -> Any:
    own_name = "AsyncLLM" if name == "AsyncLLMEngine" else name
    for home, names in _NAMES_BY_HOME.items():
        if own_name in names.split():
            return getattr(import_module(f"forerun.{home}"), own_name)
    raise AttributeError(f"module 'forerun' has no attribute {name!r}")


module_paths.install()
