"""Fuzzes each target for a while, and lists the faults. `make fuzz` runs this."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import transformers

from fuzz.seeds import Seeds
from fuzz.targets import NAMES
from support.heads import Language


def fuzz(name, seeds, base, folder, seconds):
    """Returns whether all went well. The corpus grows from one run to the next."""
    shutil.rmtree(folder / "findings", ignore_errors=True)
    for part in ("corpus", "seeds", "findings", "scratch"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(seeds):
        (folder / "seeds" / str(index)).write_bytes(seed)
    flags = [f"-max_total_time={seconds}", f"-max_len={max(map(len, seeds)) + 6000}"]
    flags += [
        "-timeout=60",
        "-len_control=0",
        "-print_final_stats=1",
        f"-artifact_prefix={folder}/findings/",
    ]
    # A mutated name must not be looked up on the hub.
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "FORERUN_CACHE_GB": "0"}
    with (folder / "log").open("w") as log:
        command = [sys.executable, "-m", "fuzz.worker", name, base, folder, *flags]
        run = subprocess.run(command, env=environment, stdout=log, stderr=log)
    counts = re.findall(r"executed_units: (\d+)", (folder / "log").read_text(errors="replace"))
    findings = sorted(path for path in (folder / "findings").iterdir() if path.suffix != ".txt")
    print(f"{name}: {sum(map(int, counts)):,} inputs, {len(findings)} faults", flush=True)
    for path in [*findings, *([folder / "log"] if run.returncode else [])]:
        print(f"  {path}", flush=True)
    return not findings and not run.returncode


def main():
    parser = argparse.ArgumentParser(prog="fuzz", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="TARGET", help=", ".join(NAMES))
    parser.add_argument("--seconds", type=int, default=60, help="for each target")
    parser.add_argument("--output", type=Path, default=Path("build/fuzz"))
    args = parser.parse_args()
    if unknown := set(args.names) - set(NAMES):
        parser.error(f"there is no target {min(unknown)}; choose among {', '.join(NAMES)}")
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        language = Language(Path(scratch, "base"))
        seeds = Seeds(language, Path(scratch))
        results = [
            fuzz(name, getattr(seeds, name)(), language.path, args.output / name, args.seconds)
            for name in args.names or NAMES
        ]
    return 0 if all(results) else 1


sys.exit(main())
