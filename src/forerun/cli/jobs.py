"""What `forerun generate` and `forerun run-batch` share: the flags and the run of a batch job."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forerun.cli.flags import add_flags, given_options
from forerun.config.chat import ChatConfig
from forerun.config.fields import options_of
from forerun.config.server import ServerConfig
from forerun.errors import ForerunError
from forerun.utils.textfiles import check_writable

if TYPE_CHECKING:
    from forerun.batch.job import BatchJob

# These guard a server's clients from each other. A job has one user.
_NO_LIMITS = ("max_prompts", "max_n", "max_stop_strings", "max_bad_words", "max_stop_length")


def add_job_flags(parser: argparse.ArgumentParser, *server_options: str) -> None:
    parser.add_argument(
        "--force", action="store_true", help="replace an output that is finished or another job's"
    )
    names = [*options_of(ChatConfig), *server_options]
    options = {name: spec for name, (spec, _) in options_of(ServerConfig).items() if name in names}
    add_flags(parser.add_argument_group("chat options"), options)
    parser.set_defaults(server_flags=list(options))


def server_options_from(args: argparse.Namespace) -> dict[str, Any]:
    """The chat and server options that were given.

    A template's file is read, since its text decides the answers.
    """
    from forerun.checkpoints.chat_template import read_template

    given = given_options(args, args.server_flags)
    if given.get("chat_template"):
        given["chat_template"] = read_template(given["chat_template"])
    return given


def server_config(options: dict[str, Any]) -> ServerConfig:
    """The `ServerConfig` of a batch job, with the limits on requests lifted.

    Nothing listens, so the key only stands in for the environment's.
    """
    limits: dict[str, Any] = dict.fromkeys(_NO_LIMITS, 2**31)
    return ServerConfig(api_key=["unused"], **limits, **options)


def check_output(output: Path | None, *inputs: str | Path | None) -> None:
    if output and str(output) != "-":
        given = ("/dev/stdin" if path == "-" else path for path in inputs if path)
        check_writable(output, map(Path, given))


def run_job(job: "BatchJob") -> None:
    """Runs a job, prints its summary on standard error, and raises if a row failed."""
    from forerun.cli.terminal import Summary

    summary = Summary()
    result = job.run(summary.add)
    if result.engine:
        summary.print(result.engine)
    if result.failures:
        counts = f"{result.failures:,} of {result.rows:,}"
        raise ForerunError(f"{counts} rows failed; each has its `error` in the output.")
