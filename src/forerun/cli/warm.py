"""forerun warm: prepares the default drafter that guesses from hidden states."""

import argparse
import sys

from forerun.cli.flags import add_engine_flags, config_from
from forerun.cli.parser import Commands, positive


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "warm",
        help="speed up a model that has no drafter, from text that it writes itself",
        description="Needed once for a model. `forerun serve` does it by itself while idle.",
    )
    parser.add_argument(
        "--tokens", type=positive, metavar="N", help="to learn from (default: 32,768)"
    )
    add_engine_flags(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    config = config_from(args)

    from forerun.speculation.drafters.linear.state_map import USUAL_TOKENS
    from forerun.training.warming import warm

    print(
        f"The model is warm, from {warm(config, args.tokens or USUAL_TOKENS):,} tokens.",
        file=sys.stderr,
    )
