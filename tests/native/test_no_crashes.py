"""No call into the native module ends the process. `make sanitize` also sees the near misses."""

import json
import subprocess
import sys
from enum import Enum
from pathlib import Path

import numpy as np
import pytest

from forerun import _native
from forerun.backends.backend import StateSlots
from support.native_fuzz import misaligned
from support.native_scenarios import SCENARIOS, X, new_device, product


def run_alone(module, *words):
    command = [sys.executable, "-X", "faulthandler", "-m", f"support.{module}", *words]
    tests = Path(__file__).parents[1]
    done = subprocess.run(command, cwd=tests, capture_output=True, text=True, timeout=600)
    last_line = done.stdout.strip().rpartition("\n")[2]
    assert done.returncode == 0, f"{last_line}\n{done.stderr}"
    return last_line


def bindings_with_arguments():
    names = set()
    for name, member in vars(_native).items():
        if isinstance(member, type) and not issubclass(member, Enum):
            methods = [
                key for key, value in vars(member).items() if "nb_method" in repr(type(value))
            ]
            names |= {f"{name}.{method}" for method in methods}
        elif "nb_func" in repr(type(member)):
            names.add(name)
    return names - {"supported_isas"}


def test_every_binding_survives_hostile_arguments():
    outcomes = json.loads(run_alone("native_fuzz", "0", "100"))
    assert set(outcomes) == bindings_with_arguments()
    for name, counts in outcomes.items():
        assert counts.keys() == {"answered", "refused"}, name


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_process_survives(name):
    assert run_alone("native_scenarios", name) == "done"


def test_a_value_serves_only_its_own_program():
    first, second = (_native.Program(new_device(1)) for _ in range(2))
    foreign, _ = first.input(8), second.input(8)
    with pytest.raises(ValueError, match="another program"):
        second.scale(foreign, 2.0)


def test_sizes_that_would_overflow_are_refused():
    program = _native.Program(new_device(1))
    wide = [program.concatenate([program.rotary_angles([1.0] * 2**11, 1.0)] * 2**12)]
    wide += [program.scale(wide[0], 2.0) for _ in range(130)]
    for value in wide:
        program.slice(value, 1, 1)
    program.finish([])
    with pytest.raises(ValueError, match="too wide together"):
        program.run(1, [([0], 0, [], [], 0, StateSlots())], [], [])
    with pytest.raises(ValueError, match=r"1 to 2\^20 rows"):
        program.run(2**31 - 1, [], [], [])
    with pytest.raises(ValueError, match="too many rows beside its trunk"):
        program.run(1, [([0], 2**15, [], [0] * 2**15, 0, StateSlots())], [], [])


@pytest.mark.parametrize("logits", [X[0].astype(np.float64), X[0, ::2]], ids=["wide", "strided"])
def test_no_argument_is_converted(logits):
    with pytest.raises(TypeError):
        _native.logprobs(new_device(1), logits, 0, 1)


def test_a_result_is_never_written_to_a_converted_copy_or_out_of_line():
    program = product(new_device(1))
    with pytest.raises(TypeError):
        program.run(len(X), [], [X], [X.astype(np.float64)])
    with pytest.raises(ValueError, match="not aligned"):
        program.run(len(X), [], [X], [misaligned(X)])
