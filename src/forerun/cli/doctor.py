"""forerun doctor: what speculation can do here, and why a drafter does not help."""

import argparse
import dataclasses
import json
import shlex
from functools import partial
from typing import Any

from forerun.cli.flags import config_from
from forerun.cli.parser import Commands, positive
from forerun.cli.serve import add_serve_flags, idle_server_options, server_options_from
from forerun.config.engine import EngineConfig
from forerun.config.fields import options_of
from forerun.config.server import ServerConfig
from forerun.errors import ForerunError


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "doctor",
        help="find out whether speculation helps, and why not",
        description="Takes every flag of `forerun serve`. Exits with 1 if a drafter is broken.",
        conflict_handler="resolve",
    )
    add_serve_flags(parser)
    parser.add_argument(
        "--speculative-model",
        action="append",
        dest="examined",
        metavar="DRAFTER",
        help="a drafter to examine; may be repeated (default: the built-in ones)",
    )
    parser.add_argument("--prompts", metavar="FILE", help="JSON Lines (default: built-in prompts)")
    parser.add_argument(
        "--seconds", type=positive, default=45, metavar="N", help="for the prompts (default: 45)"
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.set_defaults(run=run, speculative_model=None)


def run(args: argparse.Namespace) -> None:
    server_options = server_options_from(args)
    ServerConfig(**server_options)  # the command line that is advised must be one that works
    names = dict.fromkeys(args.examined or ())
    config = partial(config_from, args, idle_server_options(args))
    configs = [config(speculative_model=name) for name in names] or [config()]

    from forerun.checkpoints.chat_template import read_template
    from forerun.doctor.examination import Doctor
    from forerun.doctor.prompts import BUILT_IN
    from forerun.doctor.text import as_text
    from forerun.prompt_files import read_prompts

    records = read_prompts(args.prompts) if args.prompts else BUILT_IN
    template = read_template(args.chat_template) if args.chat_template else None
    doctor = Doctor(records, args.seconds, template, partial(_serve_command, server_options))
    findings = doctor.examine(configs)
    print(json.dumps(dataclasses.asdict(findings), indent=1) if args.json else as_text(findings))
    broken = [
        f"{report.name} ({report.cause.name})" for report in findings.drafters if report.cause
    ]
    if broken:
        raise ForerunError(f"Broken: {', '.join(dict.fromkeys(broken))}; the report says why.")


def _serve_command(server_options: dict[str, Any], config: EngineConfig) -> str:
    changed = {
        name: value
        for name, (_, default) in options_of(EngineConfig).items()
        if (value := getattr(config, name)) != default
    }
    words = ["forerun", "serve", changed.pop("model")]
    for name, value in (changed | server_options).items():
        flag = name.replace("_", "-")
        if name == "api_key":  # reports get pasted into public places
            value = "YOUR_KEY"
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif isinstance(value, dict):
            words += [f"--{flag}", json.dumps(value)]
        else:
            words += [f"--{flag}", *map(str, value if isinstance(value, list) else [value])]
    return shlex.join(words)
