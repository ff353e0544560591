"""The entry point."""

import io
import os
import sys
from collections.abc import Sequence

from forerun import __version__
from forerun.cli import bench, chat, doctor, generate, index, run_batch, serve, train, warm
from forerun.cli.parser import Parser
from forerun.errors import EngineError, ForerunError
from forerun.utils.log import printable

_COMMANDS = (generate, run_batch, chat, serve, index, bench, doctor, train, warm)


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="forerun", description="LLM inference built around speculative decoding.")
    parser.add_argument("--version", action="version", version=f"forerun {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for command in _COMMANDS:
        command.register(commands)
    args = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # whose encoding may lack some characters
        sys.stdout.reconfigure(errors="replace")
    try:
        args.run(args)
        sys.stdout.flush()
    except (ForerunError, EngineError) as error:
        return _fail(str(error))
    except MemoryError:
        return _fail("Memory ran out; use --quantization, a smaller KV budget or a smaller model.")
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would otherwise complain while it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        return _fail(f"{error.strerror or error}: {error.filename or 'while reading or writing'}.")
    return 0


def _fail(message: str) -> int:
    print(f"forerun: {printable(message)}", file=sys.stderr)
    return 1
