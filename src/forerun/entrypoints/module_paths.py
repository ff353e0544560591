"""Makes vLLM's module paths importable, without a folder for each."""

import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each of vLLM's modules, with the names that scripts take from it.
MODULES = {
    "benchmarks.datasets": "add_dataset_parser get_samples",
    "config": "CompilationConfig PoolerConfig StructuredOutputsConfig",
    "engine.arg_utils": "AsyncEngineArgs EngineArgs",
    "engine.async_llm_engine": "AsyncLLMEngine",
    "engine.llm_engine": "LLMEngine",
    "entrypoints.llm": "LLM",
    "inputs": "PromptType TextPrompt TokensPrompt",
    "inputs.data": "PromptType TextPrompt TokensPrompt",
    "logprobs": "Logprob",
    "lora.request": "LoRARequest",
    "pooling_params": "PoolingParams",
    "sampling_params": "GuidedDecodingParams RequestOutputKind SamplingParams "
    "StructuredOutputsParams",
    "utils": "FlexibleArgumentParser random_uuid",
    "utils.argparse_utils": "FlexibleArgumentParser",
    "utils.print_utils": "print_embeddings",
    "v1.engine.async_llm": "AsyncLLM",
    "v1.engine.llm_engine": "LLMEngine",
    "v1.metrics.reader": "Counter Gauge Histogram Metric Vector",
}

# Where those live that are not names of the package itself.
_HOMES = {
    "add_dataset_parser": "entrypoints.script_helpers",
    "get_samples": "entrypoints.script_helpers",
    "print_embeddings": "entrypoints.script_helpers",
    "random_uuid": "entrypoints.script_helpers",
    "Logprob": "outputs",
    "FlexibleArgumentParser": "cli.parser",
    **dict.fromkeys(MODULES["v1.metrics.reader"].split(), "engine.metric_reader"),
}
_RENAMED = {"GuidedDecodingParams": "StructuredOutputsParams"}


def find_name(path: str, name: str) -> Any:
    """The `__getattr__` of the module at `path`."""
    names = MODULES.get(path, "").split()
    if name == "__all__":
        return names
    if name not in names:
        raise AttributeError(f"module 'forerun.{path}' has no attribute {name!r}")
    if path == "config":  # these options are mappings here
        return dict
    home = f"forerun.{_HOMES[name]}" if name in _HOMES else "forerun"
    return getattr(import_module(home), _RENAMED.get(name, name))


class _AliasImporter:
    """The last finder that Python asks, so that a real module always wins."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        package, _, inner = name.partition(".")
        if package == "forerun" and any(f"{each}.".startswith(f"{inner}.") for each in MODULES):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(find_name, module.__name__.partition(".")[2])


def install() -> None:
    importer = _AliasImporter()
    sys.meta_path.append(importer)
    for real_package in ("forerun.config", "forerun.utils"):
        importer.exec_module(import_module(real_package))
