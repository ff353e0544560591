"""A flag for every engine and sampling option."""

import argparse
import json
from collections.abc import Iterable, Mapping
from typing import Any

from forerun.config.engine import EngineConfig
from forerun.config.fields import Option, options_of
from forerun.config.spellings import engine_config, engine_options
from forerun.config.vllm_options import SERVER_SIDE
from forerun.errors import OptionError
from forerun.sampling.params import SamplingParams

_SHORT_FLAGS = {
    "quantization": "-q",
    "speculative_config": "-sc",
    "compilation_config": "-cc",
    "attention_config": "-ac",
    "optimization_level": "-O",
    "tensor_parallel_size": "-tp",
    "pipeline_parallel_size": "-pp",
    "decode_context_parallel_size": "-dcp",
    "prefill_context_parallel_size": "-pcp",
    "enable_expert_parallel": "-ep",
    "data_parallel_size": "-dp",
    "data_parallel_size_local": "-dpl",
    "data_parallel_address": "-dpa",
    "data_parallel_rpc_port": "-dpp",
    "data_parallel_backend": "-dpb",
    "api_server_count": "-asc",
    "speculative_draft_tensor_parallel_size": "-spec-draft-tp",
}


def _sampling_options() -> dict[str, Option]:
    """The sampling options that get flags: those that no engine option has the name of."""
    taken = engine_options()
    return {
        name: spec for name, (spec, _) in options_of(SamplingParams).items() if name not in taken
    }


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    """Adds MODEL and a flag for each engine option.

    Call it after the command has added its own flags, which win where a name is the same.
    """
    parser.add_argument("model_argument", nargs="?", metavar="MODEL", help="a hub name or a folder")
    servers = SERVER_SIDE.options()
    options = {name: spec for name, spec in engine_options().items() if name not in servers}
    parser.set_defaults(engine_flags=add_missing_flags(parser, options))


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    add_flags(parser.add_argument_group("sampling options"), _sampling_options())


def add_missing_flags(parser: argparse.ArgumentParser, options: Mapping[str, Option]) -> list[str]:
    """Adds the engine options whose names the parser has not yet taken, and returns the names."""
    taken = {action.dest for action in parser._actions}
    missing = {name: spec for name, spec in options.items() if name not in taken}
    add_flags(parser.add_argument_group("engine options"), missing)
    return list(missing)


def config_from(args: argparse.Namespace, also_idle: Any = (), **overrides: Any) -> EngineConfig:
    given = given_options(args, args.engine_flags)
    if (
        args.model_argument
        and given.setdefault("model", args.model_argument) != args.model_argument
    ):
        raise OptionError("The model is given twice, as an argument and as --model; keep one.")
    return engine_config(given | overrides, also_idle)


def sampling_from(args: argparse.Namespace) -> dict[str, Any]:
    """The sampling options that were given, checked before any model is loaded."""
    given = given_options(args, _sampling_options())
    if args.seed is not None:
        given["seed"] = args.seed
    unlimited: dict[str, Any] = {"max_tokens": None}
    SamplingParams(**(unlimited | given))
    return given


def given_options(args: argparse.Namespace, options: Iterable[str]) -> dict[str, Any]:
    return {name: value for name in options if (value := getattr(args, name)) is not None}


def add_flags(group: argparse._ArgumentGroup, options: dict[str, Option]) -> None:
    for name, spec in options.items():
        flags = ["--" + name.replace("_", "-"), *filter(None, [_SHORT_FLAGS.get(name)])]
        group.add_argument(*flags, dest=name, default=None, help=spec.help, **_parsing(spec))


def _parsing(spec: Option) -> dict[str, Any]:
    if spec.kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if spec.kind is list:
        return {"action": "extend", "nargs": "+", "type": spec.item, "metavar": "VALUE"}
    if spec.kind is dict:
        return {"type": _json, "metavar": "JSON"}
    if spec.is_size:  # read when it is checked
        return {"metavar": "SIZE"}
    metavar = "|".join(spec.choices) or {int: "N", float: "X"}.get(spec.kind, "TEXT")
    return {"type": spec.kind, "metavar": metavar}


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"is not valid JSON ({error})") from None
