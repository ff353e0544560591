"""forerun train: makes a drafter for a model."""

import argparse
import shlex
import time

from forerun.cli.flags import add_engine_flags, add_flags, config_from, given_options
from forerun.cli.parser import Commands
from forerun.config.fields import options_of
from forerun.config.training import TrainingConfig
from forerun.utils.extras import require_extra
from forerun.utils.log import printable

_OPTIONS = {name: spec for name, (spec, _) in options_of(TrainingConfig).items()}


def register(commands: Commands) -> None:
    parser = commands.add_parser("train", help="train a drafter for a model")
    add_flags(parser.add_argument_group("training options"), _OPTIONS)
    add_engine_flags(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    started = time.monotonic()
    options = TrainingConfig(**given_options(args, _OPTIONS))
    config = config_from(args, prefix_cache_dir=None)
    require_extra("torch", "Training")
    from forerun.training.run import train

    lines = train(config, options, lambda: time.monotonic() - started)
    serve = ["forerun", "serve", config.model, "--speculative-model", options.output]
    print(printable("\n".join([*lines, f"Serve it with: {shlex.join(serve)}"])))
