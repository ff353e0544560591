"""A flag for every engine and sampling option."""

import argparse
import json
from typing import Any

from forerun.config.engine import EngineConfig
from forerun.config.fields import Option, options_of
from forerun.config.spellings import ALIASES, IDLE, ONLY_AT, TRANSLATED, engine_config
from forerun.errors import OptionError
from forerun.sampling.params import SamplingParams

_SHORT_FLAGS = {
    "quantization": "-q",
    "speculative_config": "-sc",
    "tensor_parallel_size": "-tp",
    "pipeline_parallel_size": "-pp",
    "data_parallel_size": "-dp",
    "speculative_draft_tensor_parallel_size": "-spec-draft-tp",
}


def engine_options() -> dict[str, Option]:
    own = {name: spec for name, (spec, _) in options_of(EngineConfig).items()}
    hidden = {name: own[real].kind for name, real in ALIASES.items()} | IDLE
    hidden |= {name: type(values[0]) if values else str for name, values in ONLY_AT.items()}
    return (
        own | TRANSLATED | {name: Option(argparse.SUPPRESS, kind) for name, kind in hidden.items()}
    )


def _sampling_options() -> dict[str, Option]:
    """Where the engine has an option of the same name, its flag serves."""
    taken = engine_options()
    return {
        name: spec for name, (spec, _) in options_of(SamplingParams).items() if name not in taken
    }


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model_argument", nargs="?", metavar="MODEL", help="a hub name or a folder")
    add_flags(parser.add_argument_group("engine options"), engine_options())


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    add_flags(parser.add_argument_group("sampling options"), _sampling_options())


def config_from(args: argparse.Namespace, **overrides: Any) -> EngineConfig:
    given = given_options(args, engine_options())
    if (
        args.model_argument
        and given.setdefault("model", args.model_argument) != args.model_argument
    ):
        raise OptionError("The model is given twice, as an argument and as --model; keep one.")
    return engine_config(given | overrides)


def sampling_from(args: argparse.Namespace) -> dict[str, Any]:
    """The sampling options that were given, checked before any model is loaded."""
    given = given_options(args, _sampling_options())
    if args.seed is not None:
        given["seed"] = args.seed
    unlimited: dict[str, Any] = {"max_tokens": None}
    SamplingParams(**(unlimited | given))
    return given


def given_options(args: argparse.Namespace, options: dict[str, Option]) -> dict[str, Any]:
    return {name: value for name in options if (value := getattr(args, name)) is not None}


def add_flags(group: argparse._ArgumentGroup, options: dict[str, Option]) -> None:
    for name, spec in options.items():
        flags = ["--" + name.replace("_", "-"), *filter(None, [_SHORT_FLAGS.get(name)])]
        if name == "n":
            flags.append("-n")
        group.add_argument(*flags, dest=name, default=None, help=spec.help, **_parsing(spec))


def _parsing(spec: Option) -> dict[str, Any]:
    if spec.kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if spec.kind is list:
        return {"action": "extend", "nargs": "+", "type": spec.item, "metavar": "VALUE"}
    if spec.kind is dict:
        return {"type": _json, "metavar": "JSON"}
    metavar = "|".join(spec.choices) or {int: "N", float: "X"}.get(spec.kind, "TEXT")
    return {"type": spec.kind, "metavar": metavar}


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"is not valid JSON ({error})") from None
