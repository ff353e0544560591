"""forerun bench serve: its flags."""

import argparse
import math
import os
import time
from typing import TYPE_CHECKING

from forerun.cli.flags import add_flags, given_options
from forerun.cli.parser import positive
from forerun.config.fields import Option
from forerun.errors import OptionError

if TYPE_CHECKING:
    from forerun.bench.report import Report

_COMPLETIONS, _CHAT = "/v1/completions", "/v1/chat/completions"
_REQUEST_FIELDS = {
    "temperature": Option("(default: 0)", float),
    "ignore_eos": Option("ask for exactly --output-len tokens; not every server can", bool),
    "extra_body": Option("more fields for each request", dict),
}


def add_serve_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--base-url", metavar="URL", help="the server (default: http://HOST:PORT)")
    add("--host", default="127.0.0.1")
    add("--port", type=positive, default=8000, metavar="N")
    add("--endpoint", choices=(_COMPLETIONS, _CHAT), default=_COMPLETIONS)
    add("--model", help="(default: the first that the server lists)")
    add("--api-key", metavar="KEY", help="(default: $FORERUN_API_KEY)")
    add("--prompts", metavar="FILE", help="JSON Lines of prompts (default: random words)")
    add("--num-prompts", type=positive, metavar="N", help="(default: the file's, or 32)")
    add("--input-len", "--random-input-len", type=positive, default=32, metavar="N")
    add("--output-len", "--random-output-len", type=positive, default=128, metavar="N")
    add("--request-rate", type=float, default=math.inf, metavar="X", help="a second, on average")
    add("--max-concurrency", "--concurrency", type=positive, metavar="N", help="requests at once")
    add("--seed", type=int, default=0, metavar="N", help="of the random words and arrivals")
    add_flags(parser.add_argument_group("request fields"), _REQUEST_FIELDS)


def measure_server(args: argparse.Namespace) -> "Report":
    from forerun.bench import serve
    from forerun.bench.client import Remote
    from forerun.prompt_files import read_prompts

    if not args.request_rate > 0:
        raise OptionError("--request-rate must be above 0; inf sends all requests at once.")
    url = args.base_url or f"http://{args.host}:{args.port}"
    if not url.startswith(("http://", "https://")):
        raise OptionError("--base-url must start with http:// or https://.")
    if args.prompts:
        records = read_prompts(args.prompts)
    else:
        records = serve.random_records(args.num_prompts or 32, args.input_len, args.seed)

    remote = Remote(url, args.api_key or os.environ.get("FORERUN_API_KEY"))
    model = args.model or remote.first_model()
    given = given_options(args, _REQUEST_FIELDS)
    extra = _REQUEST_FIELDS["extra_body"].checked("--extra-body", given.pop("extra_body", {}))
    shared = {"model": model, "max_tokens": args.output_len, "temperature": 0} | given | extra
    count = args.num_prompts or len(records)
    bodies = serve.request_bodies(records, count, args.endpoint == _CHAT, shared)

    started = time.perf_counter()
    traces = serve.send_all(
        remote, args.endpoint, bodies, args.request_rate, args.max_concurrency, args.seed
    )
    load = f"rate {args.request_rate:g}/s, at most {args.max_concurrency or count} at once"
    setup = {"server": url, "endpoint": args.endpoint, "model": model, "load": load}
    return serve.summarise(traces, time.perf_counter() - started, setup)
