"""forerun run-batch: answers a file of requests in OpenAI's batch format."""

import argparse
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from forerun.cli.flags import add_engine_flags, add_flags, config_from, given_options
from forerun.cli.jobs import (
    add_job_flags,
    check_output,
    run_job,
    server_config,
    server_options_from,
)
from forerun.cli.parser import Commands
from forerun.config.foreign import ForeignOptions
from forerun.errors import ForerunError, first_line

_URL_STARTS = ("http://", "https://")
_DOWNLOAD_SECONDS = 60

VLLM_OPTIONS = ForeignOptions(
    switches="enable_prompt_tokens_details enable_force_include_usage enable_auto_tool_choice "
    "disable_log_requests",
    values="output_tmp_dir max_inflight max_log_len url host port",
    only_at={"enable_metrics": (False,), "enable_log_requests": (False,)},
)


def register(commands: Commands) -> None:
    parser = commands.add_parser("run-batch", help="answer a file in OpenAI's batch format")
    add_batch_flags(parser)
    parser.set_defaults(run=run)


def add_batch_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-i", "--input-file", metavar="FILE", required=True, help="or a URL; - is standard input"
    )
    parser.add_argument(
        "-o", "--output-file", metavar="FILE", required=True, help="- is standard output"
    )
    add_job_flags(parser, "served_model_name", "lora_modules", "response_role")
    add_flags(parser.add_argument_group(), VLLM_OPTIONS.options())
    add_engine_flags(parser)


def run(args: argparse.Namespace) -> None:
    from forerun.batch.job import BatchJob
    from forerun.batch.openai_rows import OpenAIRows
    from forerun.server.protocols.served_model import ServedModel, check_adapters
    from forerun.utils.records import open_records

    config = config_from(args, VLLM_OPTIONS.take_from(given_options(args, VLLM_OPTIONS.options())))
    if args.output_file.startswith(_URL_STARTS):
        raise ForerunError("An output URL is not supported; write a file, and upload that.")
    output, options = Path(args.output_file), server_options_from(args)
    check_output(output, args.input_file)
    served = server_config(options)
    served_model = partial(ServedModel, config=served)
    # The adapters' contents decide the answers, wherever they lie.
    options["lora_modules"] = check_adapters(config, served) or None
    with _local_copy(args.input_file) as (path, name), open_records(path, name=name) as records:
        form = OpenAIRows(config.seed)
        run_job(
            BatchJob(records, records.name, form, output, config, served_model, options, args.force)
        )


@contextmanager
def _local_copy(source: str) -> Iterator[tuple[str, str | None]]:
    """Downloads the input if it is a URL.

    Yields a path to read, and a name for messages. A URL's query may be a secret, and is left
    out.
    """
    if not source.startswith(_URL_STARTS):
        yield source, None
        return
    from http.client import HTTPException
    from urllib.request import urlopen

    with tempfile.TemporaryFile() as copy:
        try:
            with urlopen(source, timeout=_DOWNLOAD_SECONDS) as reply:
                shutil.copyfileobj(reply, copy)
        except (OSError, HTTPException) as error:
            raise ForerunError(f"Cannot download the input ({first_line(error)}).") from None
        copy.seek(0)
        yield f"/dev/fd/{copy.fileno()}", source.partition("?")[0]
