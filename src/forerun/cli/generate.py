"""forerun generate: answers one prompt as a stream, or a file of them as JSON Lines."""

import argparse
import dataclasses
import json
import sys
from contextlib import closing, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from forerun.cli.flags import add_engine_flags, add_sampling_flags, config_from, sampling_from
from forerun.cli.parser import Commands
from forerun.errors import ForerunError
from forerun.outputs import RequestOutput
from forerun.sampling.json_schema import prepared_schema
from forerun.utils.textfiles import check_writable, decode_text, read_text

if TYPE_CHECKING:
    from forerun.engine.engine import Engine
    from forerun.engine.request import Request
    from forerun.prompt_files import PromptRecord


def register(commands: Commands) -> None:
    parser = commands.add_parser("generate", help="answer a prompt, or a file of prompts")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--prompt", help="the prompt (default: standard input)")
    source.add_argument(
        "--input", metavar="FILE", help="JSON Lines of prompts; - is standard input"
    )
    parser.add_argument("--output", metavar="FILE", type=Path, help="write JSON Lines here")
    parser.add_argument("--raw", action="store_true", help="do not apply the chat template")
    parser.add_argument("--show-drafts", action="store_true", help="colour text by its drafter")
    parser.add_argument(
        "--json-schema", metavar="FILE", type=Path, help="answer in JSON that fits this schema"
    )
    add_engine_flags(parser)
    add_sampling_flags(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from forerun.cli.terminal import AnswerPrinter, command_defaults, print_summary
    from forerun.engine.loader import load_engine

    if args.json_schema:
        args.structured_outputs = _with_schema(args.structured_outputs, args.json_schema)
    sampling = sampling_from(args)
    # Plain text has no place for logprobs.
    writes_json = args.input or args.output or {"logprobs", "prompt_logprobs"} & set(sampling)
    if writes_json and args.show_drafts:
        raise ForerunError("--show-drafts colours streamed text, but this writes JSON; drop it.")
    # A log line would land in the middle of the streamed text.
    config = config_from(args, **({} if writes_json else {"disable_log_stats": True}))
    records = _records(args)
    if args.output:
        check_writable(args.output, map(Path, filter(None, [args.input, args.json_schema])))

    engine = load_engine(config)
    defaults = command_defaults(engine) | sampling
    requests = [record.request(engine.input_processor, defaults, args.raw) for record in records]
    if writes_json:
        with (
            args.output.open("w", encoding="utf-8")
            if args.output
            else nullcontext(sys.stdout) as out
        ):
            outputs = _write_json(engine, records, requests, out)
    else:
        outputs = [AnswerPrinter(engine, args.show_drafts).stream(requests[0])]
    print_summary(engine, outputs)


def _with_schema(options: Any, path: Path) -> dict[str, Any]:
    """`options` are those of --structured-outputs, which may set the layout."""
    text = read_text(path)
    try:
        schema = prepared_schema(text)
    except ForerunError as error:
        raise ForerunError(f"{path}: {error}") from None
    if options is not None and (not isinstance(options, dict) or "json" in options):
        raise ForerunError("With --json-schema, --structured-outputs can hold only other options.")
    return {**(options or {}), "json": schema}


def _records(args: argparse.Namespace) -> "list[PromptRecord]":
    from forerun.prompt_files import PromptRecord, read_prompts

    if args.input:
        return read_prompts(args.input)
    text = args.prompt
    if text is None:
        if sys.stdin.isatty():
            raise ForerunError("There is no prompt; give --prompt or --input, or pipe text in.")
        text = decode_text(sys.stdin.buffer.read(), "Standard input").removesuffix("\n")
    if not text:
        raise ForerunError("The prompt is empty; give some text.")
    return [PromptRecord("", {"prompt": text})]


def _write_json(
    engine: "Engine", records: "list[PromptRecord]", requests: "list[Request]", out: TextIO
) -> list[RequestOutput]:
    """Each line is written once it and those before it are done, so an interruption keeps them."""
    from forerun.utils.progress import progress_bar

    outputs: list[RequestOutput] = []
    with (
        progress_bar("Generating", len(requests), shown=not out.isatty()) as advance,
        closing(engine.run(requests)) as updates,
    ):
        for news in updates:
            advance(sum(request.finished for request in news))
            while len(outputs) < len(requests) and requests[len(outputs)].finished:
                fields = records[len(outputs)].fields
                outputs.append(requests[len(outputs)].output())
                print(json.dumps(fields | _result_fields(outputs[-1])), file=out, flush=True)
    return outputs


def _result_fields(output: RequestOutput) -> dict[str, Any]:
    result = dataclasses.asdict(output)
    for answer in result["outputs"]:
        del answer["text_offsets"], answer["token_drafters"]
    fields = {"text": output.outputs[0].text, "outputs": result["outputs"]}
    return fields | ({"prompt_scores": result["prompt_logprobs"]} if output.prompt_logprobs else {})
