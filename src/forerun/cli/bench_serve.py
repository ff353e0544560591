"""forerun bench serve: load on any OpenAI server, with the flags of vLLM's command."""

import argparse
import json
import math
import os
import re
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forerun.cli.bench_datasets import add_dataset_flags, dataset_from, names_a_dataset
from forerun.cli.flags import add_flags, given_options
from forerun.cli.parser import not_negative, positive
from forerun.config.fields import Option
from forerun.config.foreign import ForeignOptions, log_idle
from forerun.errors import ForerunError, OptionError
from forerun.utils.log import logger, printable
from forerun.utils.textfiles import check_writable

if TYPE_CHECKING:
    from forerun.bench.client import Remote
    from forerun.bench.report import Report
    from forerun.checkpoints.tokenizer import Tokenizer
    from forerun.prompt_files import PromptRecord

_COMPLETIONS, _CHAT = "/v1/completions", "/v1/chat/completions"
_REQUEST_FIELDS = {
    "temperature": Option("(default: 0)", float),
    **dict.fromkeys(("top_p", "min_p", "repetition_penalty"), Option("", float)),
    **dict.fromkeys(("frequency_penalty", "presence_penalty"), Option("", float)),
    **dict.fromkeys(("top_k", "logprobs"), Option("", int)),
    "ignore_eos": Option("ask for answers of full length (default: with a random dataset)", bool),
    "chat_template_kwargs": Option("for the chat endpoint", dict),
    "extra_body": Option("more fields for each request", dict),
}
_VLLM_OPTIONS = ForeignOptions(
    switches="no_stream trust_remote_code",
    values="percentile_metrics request_id_prefix tokenizer_mode",  # all four latencies are given
    only_at={
        **dict.fromkeys(("insecure", "profile", "use_beam_search", "self_timed"), (False,)),
        **dict.fromkeys(("plot_timeline", "plot_dataset_stats"), (False,)),
        **dict.fromkeys(("ramp_up_strategy", "ramp_up_start_rps", "ramp_up_end_rps"), ()),
        "probe_request_rate": (0.0,),
        "lora_modules": ([],),
    },
)


def add_load_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--base-url", metavar="URL", help="the server (default: http://HOST:PORT)")
    add("--host", default="127.0.0.1", help="(default: 127.0.0.1)")
    add("--port", type=positive, default=8000, metavar="N")
    add("--endpoint", choices=(_COMPLETIONS, _CHAT), help="(default: as --backend says)")
    backends = ("openai", "openai-chat", "vllm", "forerun")
    add("--backend", "--endpoint-type", choices=backends, default="openai")
    add("--model", help="(default: the first that the server lists)")
    add("--served-model-name", metavar="NAME", help="the model's name in requests, if it differs")
    add("--tokenizer", metavar="NAME", help="to size a dataset's prompts (default: the model's)")
    add("--skip-tokenizer-init", action="store_true", help="make random prompts of words")
    add("--api-key", metavar="KEY", help="(default: $FORERUN_API_KEY)")
    add("--header", nargs="*", type=_pair, default=[], metavar="KEY=VALUE")
    add("--prompts", metavar="FILE", help="JSON Lines of prompts, in place of a dataset")
    add("--input-len", type=positive, metavar="N", help="(default: 32 words, or the dataset's)")
    add("--output-len", type=positive, metavar="N", help="(default: 128, or the dataset's)")
    add("--request-rate", type=float, default=math.inf, metavar="X", help="a second, on average")
    add("--burstiness", type=float, default=1.0, metavar="X", help="1 is Poisson; less is burstier")
    add("--max-concurrency", "--concurrency", type=positive, metavar="N", help="requests at once")
    add("--num-warmups", type=not_negative, default=0, metavar="N", help="requests, not timed")
    add("--ready-check-timeout-sec", type=not_negative, default=0, metavar="N", help="wait for it")
    add("--seed", type=int, default=0, metavar="N", help="of the prompts and arrivals")
    add("--disable-tqdm", action="store_true", help="show no progress bar")
    add_dataset_flags(parser)
    add_flags(parser.add_argument_group("request fields"), _REQUEST_FIELDS)
    results = parser.add_argument_group("results")
    add = results.add_argument
    add(
        "--metric-percentiles", type=_percentiles, default=[99], metavar="P,P", help="(default: 99)"
    )
    add("--goodput", nargs="+", type=_bound, default=[], metavar="ttft|tpot|e2el:MS")
    add("--save-result", action="store_true", help="write a JSON file with vLLM's keys")
    add("--append-result", action="store_true", help="the same, as one more line of the file")
    add("--save-detailed", action="store_true", help="add each request's figures and text")
    add("--result-dir", type=Path, default=Path(), metavar="FOLDER")
    add("--result-filename", metavar="FILE", help="(default: made of label, rate, model and time)")
    add("--label", help="(default: the backend)")
    add("--metadata", nargs="*", type=_pair, default=[], metavar="KEY=VALUE")
    add_flags(results, _VLLM_OPTIONS.options())


def measure_server(args: argparse.Namespace) -> "Report":
    from forerun.bench.serve import request_bodies, send_all, warm_up
    from forerun.bench.serve_results import details, summarize

    log_idle(_VLLM_OPTIONS.take_from(given_options(args, _VLLM_OPTIONS.options())))
    if not (args.request_rate > 0 and args.burstiness > 0):
        raise OptionError("--request-rate and --burstiness must be above 0; a rate may be inf.")
    if args.prompts and names_a_dataset(args):
        raise OptionError("Give --prompts or a dataset, not both.")
    endpoint = args.endpoint or (_CHAT if args.backend == "openai-chat" else _COMPLETIONS)
    remote = _remote(args)
    name, source = args.model, args.model
    if not args.model or args.ready_check_timeout_sec:
        listed = remote.first_model(args.ready_check_timeout_sec)
        name, source = (name, source) if args.model else listed
    date = time.strftime("%Y%m%d-%H%M%S")
    saved = _result_file(args, name, date)
    records, usual = _records(args, source, endpoint == _CHAT)

    given = given_options(args, _REQUEST_FIELDS)
    extra = _REQUEST_FIELDS["extra_body"].checked("--extra-body", given.pop("extra_body", {}))
    shared = {"model": args.served_model_name or name, "temperature": 0} | usual | given | extra
    count = (args.prompts and args.num_prompts) or len(records)
    bodies = request_bodies(records, count, endpoint == _CHAT, shared)
    warm_up(remote, endpoint, bodies[0], args.num_warmups, args.max_concurrency)

    before, started = remote.draft_counters(), time.perf_counter()
    pace = (args.request_rate, args.max_concurrency, args.seed, args.burstiness)
    traces = send_all(remote, endpoint, bodies, *pace, shows_progress=not args.disable_tqdm)
    seconds = time.perf_counter() - started
    drafts = {key: now - before.get(key, now) for key, now in remote.draft_counters().items()}

    load = f"rate {args.request_rate:g}/s, at most {args.max_concurrency or count} at once"
    setup = {"server": remote.base_url, "endpoint": endpoint, "model": name, "load": load}
    report = summarize(traces, seconds, setup, args.metric_percentiles, dict(args.goodput), drafts)
    about = {
        "date": date,
        "backend": args.backend,
        "endpoint_type": args.backend,
        "label": args.label,
        "model_id": name,
        "tokenizer_id": args.tokenizer or source,
        "num_prompts": count,
        **dict(args.metadata),
        "request_rate": _finite(args.request_rate),
        "burstiness": _finite(args.burstiness),
        "max_concurrency": args.max_concurrency,
    }
    report.results = about | report.results | (details(traces) if args.save_detailed else {})
    if saved:
        with saved.open("a" if args.append_result else "w") as file:
            file.write("\n" * bool(file.tell()) + json.dumps(report.results))
        logger.info("The results are in %s.", printable(str(saved)))
    return report


def _remote(args: argparse.Namespace) -> "Remote":
    from forerun.bench.client import Remote

    host = f"[{args.host}]" if ":" in args.host and "[" not in args.host else args.host
    url = args.base_url or f"http://{host}:{args.port}"
    if not url.startswith(("http://", "https://")):
        raise OptionError("--base-url must start with http:// or https://.")
    key = args.api_key or os.environ.get("FORERUN_API_KEY")
    return Remote(url, key, headers=dict(args.header))


def _records(
    args: argparse.Namespace, model: str, as_chat: bool
) -> tuple[list["PromptRecord"], dict[str, Any]]:
    """The prompts, and the request fields that are usual with them."""
    from forerun.bench.datasets import random_records, sample_requests
    from forerun.prompt_files import read_prompts

    if names_a_dataset(args):
        dataset = dataset_from(args, as_chat)
        samples = sample_requests(dataset, _tokenizer(args, model, optional=dataset.is_random))
        usual = {"ignore_eos": True} if dataset.is_random else {}
        return [sample.record(as_chat) for sample in samples], usual
    if args.prompts:
        records = read_prompts(args.prompts)
    else:
        records = random_records(args.num_prompts or 32, args.input_len or 32, args.seed)
    return records, {"max_tokens": args.output_len or 128}


def _tokenizer(args: argparse.Namespace, model: str, optional: bool) -> "Tokenizer | None":
    from forerun.checkpoints.repository import Repository
    from forerun.checkpoints.tokenizer import Tokenizer

    if args.skip_tokenizer_init:
        return None
    try:
        return Tokenizer(Repository(args.tokenizer or model))
    except ForerunError as error:
        if args.tokenizer:
            raise
        if not optional:
            raise OptionError(f"The dataset needs a tokenizer; give --tokenizer. {error}") from None
        logger.warning("No tokenizer is known for %s, so prompts are sized in words.", model)
        return None


def _result_file(args: argparse.Namespace, model: str, date: str) -> Path | None:
    """The path for --save-result, checked before the load is sent.

    The model's name is cleaned, since a server may have chosen it.
    """
    if not (args.save_result or args.append_result):
        return None
    limit = f"-concurrency{args.max_concurrency}" if args.max_concurrency else ""
    short_name = re.sub(r"[^\w.-]", "_", model.rstrip("/").rpartition("/")[2])[:100]
    usual = f"{args.label or args.backend}-{args.request_rate}qps{limit}-{short_name}-{date}.json"
    args.result_dir.mkdir(parents=True, exist_ok=True)
    path: Path = args.result_dir / (args.result_filename or usual)
    check_writable(path, [Path(given) for given in (args.prompts, args.dataset_path) if given])
    return path


def _finite(number: float) -> float | str:
    """The number, or "inf", since JSON has no infinity."""
    return number if number < math.inf else "inf"


def _pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key.strip() and equals):
        raise argparse.ArgumentTypeError("must be KEY=VALUE")
    return key.strip(), value.strip()


def _bound(text: str) -> tuple[str, float]:
    if not (match := re.fullmatch(r"(ttft|tpot|e2el):(\d+\.?\d*)", text)):
        raise argparse.ArgumentTypeError(f"must be like ttft:500, tpot:50 or e2el:9000: {text!r}")
    return match[1], float(match[2])


def _percentiles(text: str) -> list[float]:
    parts = [part.strip() for part in text.split(",")]
    if not all(re.fullmatch(r"\d\d?(\.\d+)?|100", part) for part in parts):
        raise argparse.ArgumentTypeError(f"must be numbers from 0 to 100, not {text!r}")
    return list(map(float, parts))
