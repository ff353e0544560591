"""Builds forerun, then benchmarks and tests it on a GPU, all within ten minutes.

It runs on a Python whose PyTorch suits the machine's driver, and installs nothing into it. Each
stage has a time limit and a log, and the summary names whatever failed or was cut short.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TESTS = [f"tests/{name}" for name in ("backends", "checkpoints", "engine", "models", "speculation")]
TOOLS = ["scikit-build-core", "nanobind", "cmake", "ninja", "cloudpickle"]
TOOLS += ["hypothesis", "pytest", "pytest-xdist", "scipy", "httpx", "openai"]
SECONDS = {"all": 580, "build": 240, "benchmark": 220}
GRACE_SECONDS = 10  # for a stage that is interrupted to say how far it came


class Stages:
    """Runs commands, each into its own log, against one deadline."""

    def __init__(self, logs, environment, seconds=SECONDS["all"]):
        self.logs, self.failed = logs, []
        self._environment = environment
        self._started = time.monotonic()
        self._seconds = seconds

    def run(self, name, *command, **variables):
        """Returns whether the command succeeded in time."""
        left = self._seconds - (time.monotonic() - self._started)
        limit = max(1, min(left, SECONDS.get(name, left)))
        with (self.logs / f"{name}.log").open("w") as log:
            process = subprocess.Popen(
                [sys.executable, *map(str, command)],
                stdout=log,
                stderr=subprocess.STDOUT,
                cwd=ROOT,
                env=self._environment | variables,
                start_new_session=True,
            )
            try:
                verdict = "passed" if process.wait(limit) == 0 else "FAILED"
            except subprocess.TimeoutExpired:
                verdict = f"CUT SHORT after {limit:.0f} s"
            finally:
                _stop(process)
        print(f"{name}: {verdict}, at {time.monotonic() - self._started:.0f} s ({log.name})")
        if verdict != "passed":
            self.failed.append(name)
        return verdict == "passed"

    def lines(self, name):
        return (self.logs / f"{name}.log").read_text(errors="replace").splitlines()


def _stop(process):
    """Ends a stage with all that it has started, politely at first."""
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGINT)
        process.wait(GRACE_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def requirements():
    """What the check needs beside PyTorch and Triton. Python 3.10 has no reader of TOML."""
    listed = re.search(
        r"^dependencies = \[(.*?)^\]", (ROOT / "pyproject.toml").read_text(), re.S | re.M
    )
    return [*re.findall(r'"(.+)"', listed[1]), *TOOLS]


def install(stages, site, wheels):
    """Installs the project, after the wheels or else its requirements."""
    pip = "-m", "pip", "install", "--no-compile", "--upgrade", "--target", site
    if wheels is None:
        packages = requirements()
    else:
        packages = ["--no-index", "--no-deps", *sorted(wheels.resolve().glob("*.whl"))]
    if packages[-1] != "--no-deps" and not stages.run("packages", *pip, *packages):
        return False
    project = "--no-index", "--no-deps", "--no-build-isolation", f"-Cbuild-dir={site.parent}/native"
    # pip replaces whole folders of its target, such as bin, so the project gets one of its own.
    return stages.run("build", *pip[:-1], site.with_name("project"), "-v", *project, ".")


def summarize_tests(lines):
    """The tests that failed, those that were still running, and pytest's last line."""
    verdicts = [re.match(r"\[gw\d+\] \[.*?\] (\w+) (.*)", line) for line in lines]
    ended = {found[2].strip(): found[1] for found in verdicts if found}
    started = [line.strip() for line in lines if re.match(r"tests/\S+::", line)]
    failed = [f"{how} {test}" for test, how in ended.items() if how in ("FAILED", "ERROR")]
    unread = [line for line in lines if re.match(r"ERROR tests/[^:]+( |$)", line)]
    unfinished = [f"UNFINISHED {test}" for test in started if test not in ended]
    return [*unread, *failed, *unfinished][:40] + lines[-1:]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--wheels", type=Path, help="a folder of wheels, so that no network is used"
    )
    parser.add_argument("--download", action="store_true", help="only fill that folder")
    parser.add_argument("--logs", type=Path, default=ROOT / "build/gpu/logs")
    parser.add_argument("--rehearse", action="store_true", help="without a GPU, on tiny shapes")
    parser.add_argument("pytest", nargs="*", help="tests to run in place of all, after --")
    args = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    if args.download:
        if not args.wheels:
            parser.error("--download needs --wheels")
        pip = sys.executable, "-m", "pip", "download", "--only-binary=:all:", "-d", args.wheels
        sys.exit(subprocess.call([*pip, *requirements()]))
    if args.wheels and not args.wheels.is_dir():
        parser.error(f"there is no folder {args.wheels}")

    site = ROOT / "build/gpu/packages"
    args.logs.mkdir(parents=True, exist_ok=True)
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    environment["PYTHONPATH"] = os.pathsep.join([str(site.with_name("project")), str(site)])
    environment["PATH"] = os.pathsep.join([str(site / "bin"), os.environ["PATH"]])
    stages = Stages(args.logs, environment)
    probe = "import torch, triton; print(torch.__version__, triton.__version__)"
    probe += "" if args.rehearse else "; print(torch.cuda.get_device_name())"
    if not stages.run("device", "-c", probe) or not install(stages, site, args.wheels):
        sys.exit("\n".join(stages.lines(stages.failed[0])[-30:]))

    stages.run("benchmark", "benchmarks/gpu.py", *["--rehearse"] * args.rehearse)
    workers = "-n", "logical", "--maxprocesses", "16", "--dist", "worksteal"
    pytest = (
        "-m",
        "pytest",
        "-v",
        "--tb=short",
        "--continue-on-collection-errors",
        "-m",
        "gpu",
        *workers,
    )
    stages.run("tests", *pytest, *(args.pytest or TESTS), OMP_NUM_THREADS="1")
    for part in (stages.lines("device"), stages.lines("benchmark")[-12:]):
        print("", *part, sep="\n")
    print("", *summarize_tests(stages.lines("tests")), sep="\n")
    if stages.failed:
        sys.exit(f"Failed or cut short: {', '.join(stages.failed)}. The logs are in {args.logs}.")


if __name__ == "__main__":
    main()
