"""Small functions that vLLM's example scripts import."""

import argparse
import uuid
from types import SimpleNamespace
from typing import Any

from forerun.bench.datasets import sample_requests
from forerun.checkpoints.repository import Repository
from forerun.checkpoints.tokenizer import Tokenizer
from forerun.cli.bench_datasets import add_dataset_flags, dataset_from
from forerun.utils.log import printable


def print_embeddings(embeds: list[float], prefix: str = "Embeddings") -> None:
    shown = ", ".join([*map(str, embeds[:4]), *["..."] * (len(embeds) > 4)])
    print(printable(f"{prefix}: [{shown}] (size={len(embeds)})"))


def random_uuid() -> str:
    return uuid.uuid4().hex


def add_dataset_parser(parser: argparse.ArgumentParser) -> None:
    """The dataset flags of `forerun bench`, without those that a script defines for itself."""
    add_dataset_flags(parser)
    parser.add_argument("--seed", type=int, default=0, help="of the choice of prompts")
    parser.add_argument("--trust-remote-code", action="store_true", help=argparse.SUPPRESS)


def get_samples(args: argparse.Namespace, tokenizer: Any) -> list[SimpleNamespace]:
    """The dataset's prompts as text. `tokenizer` is transformers'."""
    own = Tokenizer(Repository(tokenizer.name_or_path))
    return [
        SimpleNamespace(
            prompt=sample.text,
            prompt_len=len(sample.token_ids or own.encode(sample.text)),
            expected_output_len=sample.output_len,
            multi_modal_data=None,
        )
        for sample in sample_requests(dataset_from(args), own)
    ]
