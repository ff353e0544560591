"""forerun serve: an OpenAI-compatible HTTP server."""

import argparse
from pathlib import Path
from typing import Any

from forerun.cli.flags import (
    add_engine_flags,
    add_flags,
    config_from,
    engine_options,
    given_options,
)
from forerun.cli.parser import Commands
from forerun.config.fields import Option, options_of
from forerun.config.server import IDLE_SWITCHES, ServerConfig
from forerun.utils.log import logger

_OWN = {name: spec for name, (spec, _) in options_of(ServerConfig).items()}
_IDLE = {name: Option(argparse.SUPPRESS, bool) for name in IDLE_SWITCHES}


def register(commands: Commands) -> None:
    parser = commands.add_parser("serve", help="run an OpenAI-compatible server")
    add_serve_flags(parser)
    parser.set_defaults(run=run)


def add_serve_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="YAML of options; flags take precedence"
    )
    add_flags(parser.add_argument_group("server options"), _OWN | _IDLE)
    add_engine_flags(parser)


def server_options_from(args: argparse.Namespace) -> dict[str, Any]:
    """Those that were given. Also fills in `args` from the --config file."""
    if args.config:
        _fill_from_file(args)
    return given_options(args, _OWN)


def run(args: argparse.Namespace) -> None:
    config = ServerConfig(**server_options_from(args))
    engine_config = config_from(args)
    if idle := given_options(args, _IDLE):
        logger.info("Accepted, with nothing to do here: %s.", ", ".join(idle))

    from forerun.server.http.launch import serve

    serve(engine_config, config)


def _fill_from_file(args: argparse.Namespace) -> None:
    from forerun.config.yaml_file import read_options

    options = read_options(args.config, _OWN | _IDLE | engine_options())
    if args.model_argument:
        options.pop("model", None)
    for name, value in options.items():
        if getattr(args, name) is None:
            setattr(args, name, value)
