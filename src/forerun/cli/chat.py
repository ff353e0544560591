"""forerun chat: a conversation in the terminal."""

import argparse
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from forerun.cli.flags import add_engine_flags, add_sampling_flags, config_from, sampling_from
from forerun.cli.parser import Commands
from forerun.errors import ForerunError
from forerun.utils.log import printable
from forerun.utils.textfiles import BYTE_ORDER_MARK


def register(commands: Commands) -> None:
    parser = commands.add_parser("chat", help="talk to a model")
    parser.add_argument("--system-prompt", metavar="TEXT", help="the conversation's first message")
    parser.add_argument("--show-drafts", action="store_true", help="colour text by its drafter")
    add_engine_flags(parser)
    add_sampling_flags(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from forerun.cli.terminal import AnswerPrinter, command_defaults, print_summary
    from forerun.engine.loader import load_engine, open_target
    from forerun.prompt_files import PromptRecord

    config, sampling = config_from(args, disable_log_stats=True), sampling_from(args)
    if {"logprobs", "prompt_logprobs"} & set(sampling):
        raise ForerunError("A chat has no place to show logprobs; use `forerun generate`.")
    target = open_target(config)
    if target.tokenizer.chat_template.source is None:
        raise ForerunError(f"{config.model} has no chat template; use `forerun generate`.")
    engine = load_engine(config, target)
    defaults = command_defaults(engine) | sampling
    printer = AnswerPrinter(engine, args.show_drafts)
    opening = [{"role": "system", "content": args.system_prompt}] if args.system_prompt else []
    messages = opening
    print("Ctrl-C ends an answer, /clear starts afresh, and Ctrl-D leaves.", file=sys.stderr)

    for line in _lines():
        if line == "/clear":
            messages = opening
            continue
        asked = [*messages, {"role": "user", "content": line}]
        try:
            request = PromptRecord("", {"messages": asked}).request(
                engine.input_processor, defaults
            )
            with _interrupt_as_event() as interrupted:
                output = printer.stream(request, interrupted.is_set)
        except ForerunError as error:
            print(f"{printable(str(error))} /clear starts afresh.", file=sys.stderr)
            continue
        answer = output.outputs[0].text if output.outputs else ""
        messages = [*asked, {"role": "assistant", "content": answer}]
        print_summary(engine, [output])


def _lines() -> Iterator[str]:
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        with suppress(ImportError):
            import readline  # noqa: F401  (gives input() line editing and history)
    while True:
        try:
            if line := input("> " if is_terminal else "").lstrip(BYTE_ORDER_MARK).strip():
                yield line
        except KeyboardInterrupt:
            print("\nCtrl-D leaves.", file=sys.stderr)
        except UnicodeDecodeError:
            raise ForerunError("The input is not in this terminal's encoding; use UTF-8.") from None
        except EOFError:
            return


@contextmanager
def _interrupt_as_event() -> Iterator[threading.Event]:
    """Lets the step in progress end, so that the conversation's cached prefix survives Ctrl-C."""
    interrupted = threading.Event()
    previous = signal.signal(signal.SIGINT, lambda *_: interrupted.set())
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, previous)
