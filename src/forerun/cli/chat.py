"""forerun chat: a conversation in the terminal."""

import argparse
import select
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from forerun.cli.flags import (
    add_engine_flags,
    add_flags,
    add_sampling_flags,
    config_from,
    given_options,
    sampling_from,
)
from forerun.cli.parser import Commands
from forerun.config.chat import ChatConfig
from forerun.config.fields import options_of
from forerun.errors import ForerunError
from forerun.sampling.params import SamplingParams
from forerun.utils.log import printable
from forerun.utils.textfiles import BYTE_ORDER_MARK

# A line that follows another within this many seconds was pasted with it, not typed.
_PASTE_SECONDS = 0.05


def register(commands: Commands) -> None:
    parser = commands.add_parser("chat", help="talk to a model")
    parser.add_argument("--system-prompt", metavar="TEXT", help="the conversation's first message")
    parser.add_argument("--show-drafts", action="store_true", help="colour text by its drafter")
    options = {name: spec for name, (spec, _) in options_of(ChatConfig).items()}
    add_flags(parser.add_argument_group("chat template options"), options)
    add_engine_flags(parser)
    add_sampling_flags(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from forerun.chat.chat_model import ChatModel
    from forerun.chat.conversation import Conversation
    from forerun.checkpoints.chat_template import read_template
    from forerun.cli.terminal import AnswerPrinter, command_defaults, print_summary
    from forerun.engine.loader import load_engine, open_target

    config, sampling = config_from(args, disable_log_stats=True), sampling_from(args)
    if {"logprobs", "prompt_logprobs"} & set(sampling):
        raise ForerunError("A chat has no place to show logprobs; use `forerun generate`.")
    chat_config = ChatConfig(**given_options(args, options_of(ChatConfig)))
    if chat_config.chat_template:
        chat_config.chat_template = read_template(chat_config.chat_template)
    target = open_target(config)
    if not (chat_config.chat_template or target.tokenizer.chat_template.source):
        raise ForerunError(
            f"{config.model} has no chat template; give --chat-template or use `forerun generate`."
        )
    engine = load_engine(config, target)
    context = engine.input_processor.max_model_len
    params = SamplingParams(**command_defaults(engine) | sampling)
    model = ChatModel(engine.input_processor, chat_config)
    conversation = Conversation(model, params, context, args.system_prompt)
    printer = AnswerPrinter(engine, args.show_drafts)
    _say("Ctrl-C ends an answer, /clear starts afresh, and Ctrl-D leaves.")

    for question in _messages():
        if question.strip() == "/clear":
            conversation.clear()
            continue
        try:
            with _interrupt_as_event() as interrupted:
                prepared, dropped = conversation.ask(question)
                if dropped:
                    turns = "turn" if dropped == 1 else f"{dropped} turns"
                    _say(f"Dropped the oldest {turns} to fit the context of {context:,} tokens.")
                output = printer.stream(prepared.request, interrupted.is_set)
        except ForerunError as error:
            _say(str(error))
            continue
        if output.outputs:
            conversation.record(question, prepared, output.outputs[0])
        print_summary(engine, [output])


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def _messages() -> Iterator[str]:
    """Yields the user's messages from standard input.

    From a pipe, each line is a message. In a terminal, so are lines that are pasted together.
    """
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        with suppress(ImportError):
            import readline  # gives input() line editing and history

            readline.parse_and_bind("set enable-bracketed-paste on")
    has_ended = False
    while not has_ended:
        lines = []
        try:
            lines.append(input("> " if is_terminal else ""))
            # For terminals that do not mark a paste.
            while is_terminal and select.select([sys.stdin], [], [], _PASTE_SECONDS)[0]:
                lines.append(input("  "))
        except KeyboardInterrupt:
            _say("\nCtrl-D leaves.")
            continue
        except UnicodeDecodeError:
            raise ForerunError("The input is not in this terminal's encoding; use UTF-8.") from None
        except EOFError:
            has_ended = True
        text = "\n".join(lines).lstrip(BYTE_ORDER_MARK).strip("\n").rstrip()
        if text:
            yield text if "\n" in text else text.lstrip()  # indentation counts in pasted code


@contextmanager
def _interrupt_as_event() -> Iterator[threading.Event]:
    """Turns Ctrl-C into an event.

    The step in progress then ends, so that the conversation's cached prefix survives Ctrl-C.
    """
    interrupted = threading.Event()
    previous = signal.signal(signal.SIGINT, lambda *_: interrupted.set())
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, previous)
