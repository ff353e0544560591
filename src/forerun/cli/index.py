"""forerun index: builds the datastore that --datastore drafts from."""

import argparse
import sys
from pathlib import Path

from forerun.cli.parser import Commands
from forerun.errors import ForerunError
from forerun.utils.log import printable


def register(commands: Commands) -> None:
    parser = commands.add_parser("index", help="index documents or code, for --datastore")
    parser.add_argument("paths", nargs="+", metavar="MODEL FILE", help="then files or folders")
    parser.add_argument("--model", help="the model whose tokenizer to use")
    parser.add_argument("--revision", help="the model's branch, tag or commit")
    parser.add_argument("--download-dir", metavar="DIR", help="where downloads are kept")
    parser.add_argument("--output", metavar="DIR", type=Path, required=True, help="the datastore")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from forerun.checkpoints.repository import Repository
    from forerun.checkpoints.tokenizer import Tokenizer
    from forerun.speculation.drafters.ngram.datastore import write_datastore
    from forerun.speculation.drafters.ngram.documents import find_files, tokenize_files

    model, *paths = [args.model, *args.paths] if args.model else args.paths
    if not paths:
        raise ForerunError("There is nothing to index; name files or folders after the model.")
    if args.output.is_file():
        raise ForerunError(f"{args.output} is a file; give a folder for the datastore.")
    files = find_files(map(Path, paths))
    tokenizer = Tokenizer(Repository(model, args.revision, args.download_dir))
    tokens = write_datastore(args.output, tokenize_files(files, tokenizer), tokenizer)
    print(printable(f"Indexed {tokens:,} tokens in {args.output}."), file=sys.stderr)
