"""Tries a long grammar in a process of its own.

llguidance follows chains of rules and references by recursion, so a few thousand links overflow
the stack, and a compilation cannot be interrupted. Neither may befall the engine's process.
"""

import re
import resource
import subprocess
import sys
import threading

from llguidance import LLMatcher, LLTokenizer

from forerun.errors import RequestError

MOST_SECONDS = 10
# A grammar as short as this is spared the process: it has too few links to do harm.
_HARMLESS_CHARACTERS = 2048
# Far less than the engine's threads have, so what passes here is safe there.
_STACK_BYTES = 2**20
# Imports as this process does. With -m, a file in the working folder could stand in for a module.
_TRIAL = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as trial; trial.main()"


def check_in_isolation(lark: str) -> None:
    if len(lark) <= _HARMLESS_CHARACTERS:
        return
    command = [sys.executable, "-c", _TRIAL, *sys.path]
    run = subprocess.run(command, input=lark.encode(), capture_output=True)
    if run.returncode > 0:
        raise RuntimeError(f"A grammar's trial did not start: {run.stderr[-500:]!r}")
    if run.returncode < 0:  # ended by a signal
        raise RequestError(
            "The schema or grammar is too complex: its references chain too deep, or it takes over "
            f"{MOST_SECONDS} s to compile; simplify it."
        )


def _compile(lark: str) -> None:
    # The model's special tokens are not in this vocabulary. Ordinary faults are reported later.
    LLMatcher(LLTokenizer("byte"), re.sub(r"<\[\d+\]>", "<[0]>", lark)).compute_bitmask()


def main() -> None:
    # Processor time, so that a busy machine refuses nothing that an idle one takes.
    resource.setrlimit(resource.RLIMIT_CPU, (MOST_SECONDS, MOST_SECONDS))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    thread = threading.Thread(target=_compile, args=[sys.stdin.buffer.read().decode()])
    thread.start()
    thread.join()
