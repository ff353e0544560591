"""Fuzzes one target, in a process of its own. It goes on after a fault, and keeps one of a kind."""

import json
import logging
import random
import re
import resource
import signal
import sys
import traceback
import warnings
from contextlib import suppress
from pathlib import Path

import forerun
from forerun.errors import ForerunError
from fuzz.mutations import mutated, with_syntax

_MOST_CPU_SECONDS = 5
_MOST_BYTES = 4 << 30


class TooSlow(BaseException):
    """No `except Exception` in a parser may swallow it."""


def fault_of(target, data, harmless=(), seconds=_MOST_CPU_SECONDS):
    """What the target raised, unless that was a refusal."""

    def interrupt(*_):
        raise TooSlow

    previous = signal.signal(signal.SIGVTALRM, interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        target(data)
    except (ForerunError, *harmless):
        pass
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # a panic in Rust is no Exception
        return error
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
    return None


def _keep(fault, data, folder):
    frames = traceback.extract_tb(fault.__traceback__)
    last = [frame for frame in frames if "site-packages" not in frame.filename][-1]
    path = folder / f"{type(fault).__name__}-{Path(last.filename).stem}-{last.lineno}"
    if not path.exists():
        path.write_bytes(data)
        path.with_suffix(".txt").write_text(
            "".join(traceback.format_exception(fault)), "utf-8", "replace"
        )


def words_of_the_source():
    """Every key that the parsers may look for."""
    # In an editable install, `__path__` also lists the folder of the compiled module.
    package = Path(forerun.__file__).parent
    parts = ("checkpoints", "models", "config", "sampling")
    text = "".join(path.read_text() for part in parts for path in (package / part).rglob("*.py"))
    return sorted(set(re.findall(r'"([a-z_$][\w.-]+)"', text)))


def main(name, base, folder, *flags):
    import atheris

    with atheris.instrument_imports(include=["forerun"]):
        from fuzz.targets import Targets, Unwritable

    logging.disable()
    warnings.simplefilter("ignore")
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    target = getattr(Targets(Path(base), Path(folder, "scratch")), name)
    words = words_of_the_source()
    seeds = [path.read_bytes() for path in sorted(Path(folder, "seeds").iterdir())]

    def mutate(data, most_bytes, seed):
        rng = random.Random(seed)
        # Most of the corpus is refused at its first fault, which would hide any second one.
        data = rng.choice(seeds) if rng.random() < 0.6 else data
        if rng.random() < 0.9:
            with suppress(ValueError, RecursionError):
                return mutated(json.loads(data), rng, words)[:most_bytes]
        if rng.random() < 0.3:
            return with_syntax(data, rng)[:most_bytes]
        return atheris.Mutate(data, most_bytes)

    def run(data):
        if fault := fault_of(target, data, [Unwritable]):
            _keep(fault, data, Path(folder, "findings"))

    atheris.Setup([name, f"{folder}/corpus", f"{folder}/seeds", *flags], run, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
