"""forerun generate: answers one prompt as a stream, or a file of them as JSON Lines."""

import argparse
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forerun.cli.flags import add_engine_flags, add_sampling_flags, config_from, sampling_from
from forerun.cli.jobs import (
    add_job_flags,
    check_output,
    run_job,
    server_config,
    server_options_from,
)
from forerun.cli.parser import Commands
from forerun.cli.piped_text import piped_text, read_standard_input
from forerun.errors import ForerunError
from forerun.sampling.json_schema import prepared_schema
from forerun.utils.records import Record, open_records
from forerun.utils.textfiles import read_text

if TYPE_CHECKING:
    from forerun.engine.engine import Engine


def register(commands: Commands) -> None:
    parser = commands.add_parser("generate", help="answer a prompt, or a file of prompts")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--prompt", help="the prompt; text on standard input follows it")
    source.add_argument(
        "--input", metavar="FILE", help="JSON Lines of prompts; - is standard input"
    )
    parser.add_argument(
        "--output", metavar="FILE", type=Path, help="write JSON Lines here, or go on with them"
    )
    parser.add_argument("--raw", action="store_true", help="do not apply the chat template")
    parser.add_argument("--show-drafts", action="store_true", help="colour text by its drafter")
    parser.add_argument(
        "--json-schema", metavar="FILE", type=Path, help="answer in JSON that fits this schema"
    )
    add_job_flags(parser)
    add_engine_flags(parser)
    add_sampling_flags(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from forerun.batch.job import BatchJob
    from forerun.batch.prompt_rows import PromptRows
    from forerun.cli.terminal import AnswerPrinter, command_defaults, print_summary
    from forerun.engine.loader import load_engine
    from forerun.server.protocols.served_model import ServedModel

    if args.json_schema:
        args.structured_outputs = _with_schema(args.structured_outputs, args.json_schema)
    sampling = sampling_from(args)
    # Plain text has no place for logprobs.
    writes_json = args.input or args.output or {"logprobs", "prompt_logprobs"} & set(sampling)
    if writes_json and args.show_drafts:
        raise ForerunError("--show-drafts colours streamed text, but this writes JSON; drop it.")
    # A log line would land in the middle of the streamed text.
    config = config_from(args, **({} if writes_json else {"disable_log_stats": True}))
    check_output(args.output, args.input, args.json_schema)
    form, options = PromptRows(args.raw), server_options_from(args)

    def served_model(engine: "Engine") -> ServedModel:
        return ServedModel(engine, server_config(options), command_defaults(engine) | sampling)

    if not writes_json:
        prompt = _prompt(args.prompt)
        engine = load_engine(config)
        [request] = form.decode(served_model(engine), prompt).requests()
        print_summary(engine, [AnswerPrinter(engine, args.show_drafts).stream(request)])
        return
    settings = options | sampling | {"raw": args.raw or None}
    with ExitStack() as stack:
        file = stack.enter_context(open_records(args.input)) if args.input else None
        records, name = (file, file.name) if file else ([Record("", _prompt(args.prompt))], "")
        run_job(
            BatchJob(records, name, form, args.output, config, served_model, settings, args.force)
        )


def _with_schema(options: Any, path: Path) -> dict[str, Any]:
    """The `options` of --structured-outputs, which may set the layout, plus the file's schema."""
    text = read_text(path)
    try:
        schema = prepared_schema(text)
    except ForerunError as error:
        raise ForerunError(f"{path}: {error}") from None
    if options is not None and (not isinstance(options, dict) or "json" in options):
        raise ForerunError("With --json-schema, --structured-outputs can hold only other options.")
    return {**(options or {}), "json": schema}


def _prompt(given: str | None) -> str:
    if given is not None:
        text = "\n\n".join(filter(None, [given, piped_text()]))
    elif sys.stdin is None or sys.stdin.isatty():
        raise ForerunError("There is no prompt; give --prompt or --input, or pipe text in.")
    else:
        text = read_standard_input()
    if not text:
        raise ForerunError("The prompt is empty; give some text.")
    return text
