"""forerun bench: measurements."""

import argparse
import gc
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forerun.cli.bench_datasets import add_dataset_flags, dataset_from
from forerun.cli.bench_serve import add_load_flags, measure_server
from forerun.cli.flags import (
    add_engine_flags,
    add_flags,
    add_sampling_flags,
    config_from,
    given_options,
    sampling_from,
)
from forerun.cli.parser import Commands, Parser, not_negative, positive
from forerun.config.engine import EngineConfig
from forerun.config.foreign import ForeignOptions
from forerun.errors import OptionError
from forerun.utils.textfiles import check_writable, read_text

if TYPE_CHECKING:
    from forerun.bench.report import Report
    from forerun.engine.engine import Engine

Measure = Callable[[argparse.Namespace], "Report"]

# Of vLLM's `bench latency` and `bench throughput`.
_VLLM_OPTIONS = ForeignOptions(
    switches="""async_engine disable_detokenize disable_frontend_multiprocessing
        disable_log_requests prequeue_requests""",
    lists="served_model_name",
    only_at={"profile": (False,), "lora_path": ()},
    remedies={"profile": "`forerun bench rows --profile` gives the time by operation"},
)
# In vLLM's command, --backend chooses between engines.
_THIS_ENGINE = ("vllm", "vllm-chat", "forerun", "forerun-chat")


def register(commands: Commands) -> None:
    parser = commands.add_parser("bench", help="measure speed and quality")
    kinds = parser.add_subparsers(metavar="KIND", required=True)

    latency = _add_kind(kinds, "latency", _latency, "time to the first token, and for each after")
    latency.add_argument("--input-len", type=positive, default=32, metavar="N")
    latency.add_argument("--output-len", type=positive, default=128, metavar="N")
    latency.add_argument("--batch-size", type=positive, default=1, metavar="N")
    latency.add_argument("--num-iters", type=positive, default=3, metavar="N")
    latency.add_argument("--num-iters-warmup", type=int, default=1, metavar="N")

    throughput = _add_kind(kinds, "throughput", _throughput, "tokens a second in a batch job")
    throughput.add_argument("--input-len", type=positive, metavar="N", help="of random prompts")
    throughput.add_argument("--output-len", type=positive, metavar="N")
    throughput.add_argument("--num-warmups", type=not_negative, default=0, metavar="N")
    throughput.add_argument(
        "--backend",
        choices=("auto", "native", "torch", *_THIS_ENGINE),
        help="the engine's; a name that ends in -chat applies the chat template",
    )
    add_dataset_flags(throughput)

    rows = _add_kind(kinds, "rows", _rows, "the cost of a pass against its row count")
    rows.add_argument("--rows", type=positive, nargs="+", metavar="N", help="row counts to time")
    rows.add_argument(
        "--context", type=positive, default=32, metavar="N", help="tokens before them"
    )
    rows.add_argument("--num-iters", type=positive, default=7, metavar="N")
    rows.add_argument("--profile", action="store_true", help="also give the time by operation")

    on_off = _add_kind(kinds, "speculation", _speculation, "speculation on against off")
    on_off.add_argument("--prompts", required=True, metavar="FILE", help="JSON Lines of prompts")
    on_off.add_argument("--raw", action="store_true", help="do not apply the chat template")
    on_off.add_argument("--concurrency", type=positive, default=1, metavar="N")
    on_off.add_argument(
        "--lengths", type=_length, nargs="+", default=[None], metavar="K", help="such as: 2 4 auto"
    )

    on_off.add_argument(
        "--drafters",
        nargs="+",
        metavar="DRAFTER",
        help="compare these: each a drafter, or JSON of engine options ({} is the defaults)",
    )

    quality = _add_kind(kinds, "quality", _quality, "KL divergence from fp32 on a text")
    quality.add_argument("--text", type=Path, required=True, metavar="FILE")
    quality.add_argument("--tokens", type=positive, default=2048, metavar="N", help="how many")
    quality.add_argument("--window", type=positive, default=512, metavar="N", help="scored at once")

    add_load_flags(_add_kind(kinds, "serve", measure_server, "load on any OpenAI server"))

    for kind in (rows, on_off):
        kind.add_argument("--plot", type=Path, metavar="FILE", help="draw a PNG, SVG or PDF")
    for kind in (latency, throughput):
        add_flags(kind.add_argument_group(), _VLLM_OPTIONS.options())
    for kind in (latency, throughput, rows, on_off, quality):
        add_engine_flags(kind)
    for kind in (latency, throughput, on_off):
        add_sampling_flags(kind)


def _add_kind(kinds: Commands, name: str, measure: Measure, help: str) -> Parser:
    parser = kinds.add_parser(name, help=help, description=help)
    parser.add_argument("--output-json", "--json", type=Path, metavar="FILE", help="save results")
    parser.set_defaults(run=partial(_run, measure), plot=None)
    return parser


def _length(text: str) -> int | None:
    return None if text == "auto" else positive(text)


def _run(measure: Measure, args: argparse.Namespace) -> None:
    from forerun.bench.plot import check_plot, save_plot

    if args.output_json:
        inputs = map(vars(args).get, ("prompts", "text", "dataset_path"))
        check_writable(args.output_json, [Path(path) for path in inputs if path])
    if args.plot:
        check_plot(args.plot)
    report = measure(args)
    report.print()
    if args.output_json:
        report.save(args.output_json)
    if args.plot:
        save_plot(report, args.plot)


def _config(args: argparse.Namespace, also_idle: Any = (), **overrides: Any) -> EngineConfig:
    if args.prefix_cache_dir:  # every measurement starts from an empty cache
        also_idle, overrides["prefix_cache_dir"] = [*also_idle, "prefix_cache_dir"], None
    return config_from(args, also_idle, **{"disable_log_stats": True, **overrides})


def _engine(config: EngineConfig) -> "Engine":
    from forerun.engine.loader import load_engine

    return load_engine(config)


def _idle_options(args: argparse.Namespace) -> list[str]:
    return _VLLM_OPTIONS.take_from(given_options(args, _VLLM_OPTIONS.options()))


def _latency(args: argparse.Namespace) -> "Report":
    from forerun.bench.latency import bench_latency

    sampling = sampling_from(args)
    return bench_latency(
        _engine(_config(args, _idle_options(args))),
        sampling,
        input_length=args.input_len,
        output_length=args.output_len,
        batch_size=args.batch_size,
        iterations=args.num_iters,
        warmups=max(0, args.num_iters_warmup),
    )


def _throughput(args: argparse.Namespace) -> "Report":
    from forerun.bench.datasets import sample_requests
    from forerun.bench.throughput import bench_throughput
    from forerun.engine.loader import load_engine, open_target

    as_chat, sampling = str(args.backend).endswith("-chat"), sampling_from(args)
    if "max_tokens" in sampling:
        raise OptionError("Here --output-len sets the length of answers; leave out --max-tokens.")
    backend = None if args.backend in _THIS_ENGINE else args.backend
    dataset, config = (
        dataset_from(args, as_chat),
        _config(args, _idle_options(args), backend=backend),
    )
    target = open_target(config)
    samples = sample_requests(dataset, target.tokenizer)  # a bad file is refused before the load
    engine = load_engine(config, target)
    return bench_throughput(engine, samples, sampling, as_chat=as_chat, warmups=args.num_warmups)


def _rows(args: argparse.Namespace) -> "Report":
    from forerun.bench.rows import ROW_COUNTS, bench_rows

    counts = args.rows or ROW_COUNTS
    return bench_rows(_engine(_config(args)), counts, args.context, args.num_iters, args.profile)


def _speculation(args: argparse.Namespace) -> "Report":
    from forerun.bench.rows import ROW_COUNTS, bench_rows
    from forerun.bench.speculation import bench_speculation, compare_drafters
    from forerun.prompt_files import read_prompts

    configs = {name: _config(args, **_drafter_options(name)) for name in args.drafters or ["{}"]}
    if any(config.share_drafts for config in configs.values()):
        raise OptionError(
            "With --share-drafts each run would learn its answer from the one before."
        )
    records, sampling = read_prompts(args.prompts), sampling_from(args)
    reports: dict[str, Report] = {}
    for name, config in configs.items():
        engine = _engine(config)
        how = (args.lengths, args.concurrency, args.raw)
        report = bench_speculation(engine, records, sampling, *how)
        if args.plot and not reports:
            report.curves |= bench_rows(engine, ROW_COUNTS, context=1, iterations=3).curves
        reports[name] = report
        del engine
        gc.collect()  # the next engine needs this one's memory
    return compare_drafters(reports) if args.drafters else report


def _drafter_options(text: str) -> dict[str, Any]:
    if not text.lstrip().startswith("{"):
        return {"speculative_model": text}
    try:
        return dict(json.loads(text))
    except (ValueError, RecursionError) as error:
        raise OptionError(f"{text!r:.60} in --drafters is not valid JSON ({error}).") from None


def _quality(args: argparse.Namespace) -> "Report":
    from forerun.bench.quality import bench_quality

    return bench_quality(config_from(args), read_text(args.text), args.tokens, args.window)
