"""The flags that choose the requests of `forerun bench throughput` and `serve`."""

import argparse
from functools import partial
from typing import TYPE_CHECKING

from forerun.cli.parser import not_negative, positive
from forerun.errors import OptionError

if TYPE_CHECKING:
    from forerun.bench.datasets import Dataset

_RANDOM, _FILES = ("random", "prefix_repetition"), ("sharegpt", "custom", "spec_bench")


def add_dataset_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("dataset, with vLLM's defaults").add_argument
    size = partial(add, type=positive, metavar="N")
    add("--dataset-name", choices=(*_RANDOM, *_FILES), help="(default: random)")
    add("--dataset-path", metavar="FILE", help="for sharegpt (its default), custom and spec_bench")
    # vLLM's published command lines use the shorter spellings.
    size("--num-prompts", "--num-prompt", help="(default: 1000)")
    size("--random-input-len", "--random-input", help="(default: 1024)")
    size("--random-output-len", "--random-output", help="(default: 128)")
    add("--random-range-ratio", type=float, metavar="X", help="lengths vary by this share")
    size("--random-prefix-len", "--prefix-len", type=not_negative, help="shared by all prompts")
    size("--prefix-repetition-prefix-len", default=256)
    size("--prefix-repetition-suffix-len", default=256)
    size("--prefix-repetition-num-prefixes", default=10)
    size("--prefix-repetition-output-len", help="(default: 128)")
    size("--sharegpt-output-len", help="(default: that of each conversation's answer)")
    size("--custom-output-len", type=int, help="-1 is each row's output_tokens (default: 256)")
    size("--spec-bench-output-len", help="(default: 256)")
    add("--spec-bench-category", metavar="NAME")
    add("--skip-chat-template", action="store_true", help="for custom and spec_bench")
    add("--disable-shuffle", action="store_true", help="take a file's rows in order")
    add("--no-oversample", action="store_true", help="do not repeat the rows of a short file")


def names_a_dataset(args: argparse.Namespace) -> bool:
    shaping = [value for name, value in vars(args).items() if name.startswith("random_")]
    return any(value is not None for value in (args.dataset_name, args.dataset_path, *shaping))


def dataset_from(args: argparse.Namespace, as_chat: bool = False) -> "Dataset":
    """The `Dataset` that the flags describe.

    `as_chat` says that the prompts will go through the chat template later.
    """
    from forerun.bench.datasets import Dataset

    name = args.dataset_name or ("sharegpt" if args.dataset_path else "random")
    if (name in _FILES) != bool(args.dataset_path):
        need = "needs --dataset-path" if name in _FILES else "reads no --dataset-path"
        raise OptionError(f"The dataset {name} {need}.")
    if not 0 <= (args.random_range_ratio or 0) < 1:
        raise OptionError("--random-range-ratio must be at least 0 and below 1.")
    usual = 128 if name in _RANDOM else None if name == "sharegpt" else 256
    output_len = getattr(args, f"{name}_output_len") or getattr(args, "output_len", None) or usual
    shape = {
        "input_len": args.random_input_len or getattr(args, "input_len", None) or 1024,
        "prefix_len": args.random_prefix_len or 0,
    }
    if name == "prefix_repetition":
        shape = {
            "input_len": args.prefix_repetition_suffix_len,
            "prefix_len": args.prefix_repetition_prefix_len,
            "prefixes": args.prefix_repetition_num_prefixes,
        }
    return Dataset(
        name,
        args.num_prompts or 1000,
        output_len if output_len and output_len > 0 else None,
        args.seed or 0,
        range_ratio=args.random_range_ratio or 0.0,
        path=args.dataset_path or "",
        category=args.spec_bench_category,
        shuffles=not args.disable_shuffle,
        repeats=not args.no_oversample,
        applies_chat_template=not (as_chat or args.skip_chat_template),
        **shape,
    )
