"""forerun serve: an OpenAI-compatible HTTP server."""

import argparse
from pathlib import Path
from typing import Any

from forerun.cli.flags import (
    add_engine_flags,
    add_flags,
    config_from,
    given_options,
)
from forerun.cli.parser import Commands
from forerun.config.fields import options_of
from forerun.config.server import VLLM_OPTIONS, ServerConfig
from forerun.config.spellings import engine_options

_OWN = {name: spec for name, (spec, _) in options_of(ServerConfig).items()}


def register(commands: Commands) -> None:
    parser = commands.add_parser("serve", help="run an OpenAI-compatible server")
    add_serve_flags(parser)
    parser.set_defaults(run=run)


def add_serve_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="YAML of options; flags take precedence"
    )
    add_flags(parser.add_argument_group("server options"), _OWN | VLLM_OPTIONS.options())
    add_engine_flags(parser)


def server_options_from(args: argparse.Namespace) -> dict[str, Any]:
    """The server options that were given. Also fills in `args` from the --config file."""
    if args.config:
        _fill_from_file(args)
    return given_options(args, _OWN)


def idle_server_options(args: argparse.Namespace) -> list[str]:
    """The names of the given vLLM server options that do nothing here.

    Refuses the ones that the server cannot honour.
    """
    return VLLM_OPTIONS.take_from(given_options(args, VLLM_OPTIONS.options()))


def run(args: argparse.Namespace) -> None:
    config = ServerConfig(**server_options_from(args))
    engine_config = config_from(args, idle_server_options(args))

    from forerun.server.http.http_server import serve

    serve(engine_config, config)


def _fill_from_file(args: argparse.Namespace) -> None:
    from forerun.config.yaml_file import read_options

    engine = {name: engine_options()[name] for name in args.engine_flags}
    options = read_options(args.config, engine | VLLM_OPTIONS.options() | _OWN)
    if args.model_argument:
        options.pop("model", None)
    for name, value in options.items():
        if getattr(args, name) is None:
            setattr(args, name, value)
        elif getattr(args, f"{name}_is_partial", False):
            setattr(args, name, _merged(value, getattr(args, name)))


def _merged(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: _merged(old.get(key), value) for key, value in new.items()}
