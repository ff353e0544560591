"""forerun bench: measurements."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from forerun.cli.bench_serve import add_serve_flags, measure_server
from forerun.cli.flags import add_engine_flags, add_sampling_flags, config_from, sampling_from
from forerun.cli.parser import Commands, Parser, positive
from forerun.errors import OptionError
from forerun.utils.textfiles import check_writable, read_text

if TYPE_CHECKING:
    from forerun.bench.report import Report
    from forerun.engine.engine import Engine

Measure = Callable[[argparse.Namespace], "Report"]


def register(commands: Commands) -> None:
    parser = commands.add_parser("bench", help="measure speed and quality")
    kinds = parser.add_subparsers(metavar="KIND", required=True)

    latency = _add_kind(kinds, "latency", _latency, "time to the first token, and for each after")
    latency.add_argument("--input-len", type=positive, default=32, metavar="N")
    latency.add_argument("--output-len", type=positive, default=128, metavar="N")
    latency.add_argument("--batch-size", type=positive, default=1, metavar="N")
    latency.add_argument("--num-iters", type=positive, default=3, metavar="N")
    latency.add_argument("--num-iters-warmup", type=int, default=1, metavar="N")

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

    quality = _add_kind(kinds, "quality", _quality, "KL divergence from fp32 on a text")
    quality.add_argument("--text", type=Path, required=True, metavar="FILE")
    quality.add_argument("--tokens", type=positive, default=2048, metavar="N", help="how many")
    quality.add_argument("--window", type=positive, default=512, metavar="N", help="scored at once")

    add_serve_flags(_add_kind(kinds, "serve", measure_server, "load on any OpenAI server"))

    for kind in (rows, on_off):
        kind.add_argument("--plot", type=Path, metavar="FILE", help="draw a PNG, SVG or PDF")
    for kind in (latency, rows, on_off, quality):
        add_engine_flags(kind)
    for kind in (latency, on_off):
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
        inputs = [Path(path) for name in ("prompts", "text") if (path := vars(args).get(name))]
        check_writable(args.output_json, inputs)
    if args.plot:
        check_plot(args.plot)
    report = measure(args)
    report.print()
    if args.output_json:
        report.save(args.output_json)
    if args.plot:
        save_plot(report, args.plot)


def _engine(args: argparse.Namespace) -> "Engine":
    from forerun.engine.loader import load_engine

    return load_engine(config_from(args, disable_log_stats=True))


def _latency(args: argparse.Namespace) -> "Report":
    from forerun.bench.latency import bench_latency

    sampling = sampling_from(args)
    return bench_latency(
        _engine(args),
        sampling,
        input_length=args.input_len,
        output_length=args.output_len,
        batch_size=args.batch_size,
        iterations=args.num_iters,
        warmups=max(0, args.num_iters_warmup),
    )


def _rows(args: argparse.Namespace) -> "Report":
    from forerun.bench.rows import ROW_COUNTS, bench_rows

    counts = args.rows or ROW_COUNTS
    return bench_rows(_engine(args), counts, args.context, args.num_iters, args.profile)


def _speculation(args: argparse.Namespace) -> "Report":
    from forerun.bench.rows import ROW_COUNTS, bench_rows
    from forerun.bench.speculation import bench_speculation
    from forerun.prompt_files import read_prompts

    if args.share_drafts:
        raise OptionError(
            "With --share-drafts each run would learn its answer from the one before."
        )
    records, sampling = read_prompts(args.prompts), sampling_from(args)
    engine = _engine(args)
    report = bench_speculation(engine, records, sampling, args.lengths, args.concurrency, args.raw)
    if args.plot:
        report.curves |= bench_rows(engine, ROW_COUNTS, context=1, iterations=3).curves
    return report


def _quality(args: argparse.Namespace) -> "Report":
    from forerun.bench.quality import bench_quality

    return bench_quality(config_from(args), read_text(args.text), args.tokens, args.window)
