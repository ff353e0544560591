"""Runs `forerun warm` in a process of its own while a server has nothing to do.

The process is stopped by a signal the moment that a request arrives, so it delays none. It also
has the lowest priority, so that other programs do not notice it.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import weakref
from contextlib import suppress

from forerun.backends.native.backend import NativeBackend
from forerun.backends.native.weight_cache import WeightCache
from forerun.config.engine import EngineConfig
from forerun.core.target import TargetModel
from forerun.engine.engine import Engine
from forerun.speculation.drafters.linear.state_map import USUAL_TOKENS
from forerun.utils.log import logger

# So long without a request is idle. A client's next request comes sooner.
IDLE_SECONDS = 2.0
_SPARE_BYTES = 1 << 30
# The options that decide what the model is, and how it runs.
_KEPT_OPTIONS = ["model", "tokenizer", "revision", "tokenizer_revision", "download_dir", "dtype"]
_KEPT_OPTIONS += ["quantization", "rope_scaling", "hf_overrides", "threads"]
# It gives way before its slow imports. In a group of its own it gets no Ctrl-C, and the system
# ends it if the server dies while it is stopped.
_WARMER = """
import os, sys
os.setpgid(0, 0)
os.nice(19)
if sys.platform == "linux":
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
sys.path[:] = sys.argv[2:]
from forerun.training.warming import main
main()
"""


class IdleWarmer:
    """Warms an engine's model between its requests. Only the thread that steps may use it."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._process: subprocess.Popen[bytes] | None = None
        self._is_stopped = False
        drafter, config = engine.speculator.drafter_set.warmable, engine.config
        is_wanted = drafter and drafter.warmed_tokens < USUAL_TOKENS and config.warm_when_idle
        # Whether `work` has anything left to do.
        self.is_due = bool(is_wanted and isinstance(engine.runner.backend, NativeBackend))

    def work(self) -> None:
        """Lets the warming go on, and takes up what it has made. Call it now and then when idle."""
        if self._process is None:
            self._start()
            return
        if self._is_stopped:
            self._is_stopped = False
            self._process.send_signal(signal.SIGCONT)
        status = self._process.poll()
        self._engine.speculator.refresh()
        if status is not None:
            self._errors.seek(0)
            said = self._errors.read().decode(errors="replace").strip().rpartition("\n")[2]
            if status:
                logger.warning("Warming has ended early (%s).", said or f"status {status}")
            else:
                logger.info("The model is warm, and stays so for later starts.")
            self.close()

    def pause(self) -> None:
        if self._process and not self._is_stopped:
            self._is_stopped = True
            self._process.send_signal(signal.SIGSTOP)

    def close(self) -> None:
        self.is_due = False
        if self._process:
            self._end()
            self._errors.close()
            self._process = None

    def _start(self) -> None:
        if obstacle := _obstacle(self._engine.target):
            logger.info("The model is not warmed while idle, which needs %s.", obstacle)
            self.close()
            return
        options = {name: getattr(self._engine.config, name) for name in _KEPT_OPTIONS}
        try:
            self._errors = tempfile.TemporaryFile()  # noqa: SIM115
            self._process = process = subprocess.Popen(
                [sys.executable, "-c", _WARMER, "forerun-warm", *sys.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=self._errors,
                bufsize=0,
                env=os.environ | {"HF_HUB_OFFLINE": "1"},  # the very files that are loaded here
            )
            self._end = weakref.finalize(self, _end, process)
            assert process.stdin
            process.stdin.write(pickle.dumps(EngineConfig(**options, backend="native")))
        except OSError as error:
            logger.warning("Warming could not start (%s).", error)
            self.close()
            return
        logger.info("Warming the model while idle, once; --no-warm-when-idle turns that off.")


def _obstacle(target: TargetModel) -> str | None:
    """What the process lacks. It may need its own weights, and solves a system of twice the
    hidden size in doubles."""
    system_bytes = 8 * (2 * target.source.outline.hidden_size) ** 2
    needed = target.weight_bytes + 4 * system_bytes + _SPARE_BYTES
    if target.backend.free_memory() < needed:
        return f"{needed / 1e9:.1f} GB of free memory"
    return WeightCache().obstacle(system_bytes // 8)


def _end(process: "subprocess.Popen[bytes]") -> None:
    with process, suppress(ProcessLookupError):
        process.kill()
