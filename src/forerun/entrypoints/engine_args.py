"""The engine's options as one object, for scripts that take them from their command line."""

import argparse
import dataclasses
from typing import Any, TypeVar

from forerun.cli.flags import add_missing_flags
from forerun.config.engine import EngineConfig
from forerun.config.fields import options_of, unknown_name
from forerun.config.spellings import engine_options

_Parser = TypeVar("_Parser", bound=argparse.ArgumentParser)

# Scripts read these back, as in `if args.tensor_parallel_size > 1`. The others are None until set.
_DEFAULTS = {
    name: options_of(EngineConfig)[name][1]
    for name in ("tensor_parallel_size", "data_parallel_size", "dtype", "kv_cache_dtype")
}
# vLLM has no such flags, and its scripts define them for themselves.
_LEFT_TO_SCRIPTS = ("backend", "draft_model")
_FLAGS = {name: spec for name, spec in engine_options().items() if name not in _LEFT_TO_SCRIPTS}

_Fields: Any = dataclasses.make_dataclass(
    "_Fields", [(name, Any, _DEFAULTS.get(name)) for name in (*engine_options(), "drafters")]
)


class EngineArgs(_Fields):  # type: ignore[misc]
    """A dataclass with a field for each keyword of `LLM`, so `LLM(**asdict(engine_args))` works.

    The values are checked when an engine is made from them.
    """

    def __init__(self, model: Any = None, **options: Any) -> None:
        known = [field.name for field in dataclasses.fields(self)]
        for name in options.keys() - known:
            raise unknown_name("option", name, known)
        super().__init__(model=model, **options)

    def __repr__(self) -> str:
        given = {name: value for name, value in vars(self).items() if value is not None}
        given.pop("hf_token", None)
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in given.items())})"

    @staticmethod
    def add_cli_args(parser: _Parser) -> _Parser:
        """Adds a flag for each option. `vars(parser.parse_args())` are then keywords of `LLM`."""
        earlier = {name: parser.get_default(name) for name in _FLAGS}
        for name in add_missing_flags(parser, _FLAGS):
            default = _DEFAULTS.get(name) if earlier[name] is None else earlier[name]
            parser.set_defaults(**{name: default})
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> "EngineArgs":
        return cls(**{name: value for name, value in vars(args).items() if name in _FLAGS})


class AsyncEngineArgs(EngineArgs):
    """The same options, for `AsyncLLM.from_engine_args`."""
