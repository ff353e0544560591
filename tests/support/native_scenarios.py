"""Uses of the native module that could end a process, each to be run in one of its own.

usage: python -m support.native_scenarios NAME
"""

import gc
import mmap
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from forerun import _native

WIDTH, ROWS = 256, 16
WEIGHTS = np.random.default_rng(0).normal(size=(WIDTH, WIDTH)).astype(np.float32)
X = WEIGHTS[:ROWS].copy()
EXPECTED = np.einsum("ri,oi->ro", X, WEIGHTS)
LAYOUT = _native.Layout(_native.Format.float32, WIDTH, WIDTH)


def new_device(threads=3):
    return _native.Device(_native.supported_isas()[0], threads)


def pack(device, memory=None):
    """A map is gone once it is freed, so that any later use of it is a crash."""
    matrix = _native.Matrix(LAYOUT, memory or mmap.mmap(-1, LAYOUT.bytes))
    matrix.pack_floats(device, WEIGHTS.view(np.uint8), _native.Format.float32)
    return matrix


def product(device, layers=None):
    program = _native.Program(device)
    program.finish(program.linears(program.input(WIDTH), layers or [(pack(device), [])], True))
    return program


def assert_multiplies(program):
    out = np.empty_like(X)
    program.run(ROWS, [], [X], [out])
    assert np.abs(out - EXPECTED).max() < 1e-2


def keep_busy(*works):
    """Returns once each work has been done by a daemon thread, which repeats it for ever."""
    started = threading.Barrier(len(works) + 1)

    def repeat(work):
        work()
        started.wait()
        while True:
            work()

    for work in works:
        threading.Thread(target=repeat, args=[work], daemon=True).start()
    started.wait(60)


def dropped_parts():
    device = new_device()
    layers = [(pack(device), [])]
    program = product(device, layers)
    layers.clear()
    del device
    gc.collect()
    assert_multiplies(program)


def closed_memory():
    device, memory = new_device(), mmap.mmap(-1, LAYOUT.bytes)
    program = product(device, [(pack(device, memory), [])])
    with suppress(BufferError):
        memory.close()
    assert_multiplies(program)
    del program
    memory.close()  # nothing holds it any longer


def changed_permutation():
    device, order = new_device(), np.arange(WIDTH, dtype=np.int32)
    memory = mmap.mmap(-1, LAYOUT.bytes)
    pack(device, memory)
    program = product(device, [(_native.Matrix(LAYOUT, memory, order), [])])
    order[:] = 2**31 - 1
    assert_multiplies(program)


def threads_and_devices():
    devices = [new_device(), new_device(2)]
    programs = [product(device) for device in devices * 2]

    def work(turn):
        program = programs[turn % 4] if turn % 5 else product(new_device())
        assert_multiplies(program)
        program.take_profile()
        pack(devices[turn % 2])
        ranking = _native.sample(devices[0], X[0], None, (0.0, 0, 1.0, 0.0), 0, 0, 3)
        assert ranking[0][0] == X[0].argmax()

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(work, range(60)))


def recording_during_a_pass():
    device = new_device()
    matrix, program = pack(device), product(device)
    keep_busy(lambda: assert_multiplies(program))
    for _ in range(2000):
        with suppress(ValueError):
            program.embed(matrix)
    assert_multiplies(program)


def fork_during_a_pass():
    device, unused = new_device(), [new_device()]
    program = product(device)
    keep_busy(lambda: assert_multiplies(program))

    def in_a_child(generations):
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
            return
        status = 1
        try:
            unused.clear()
            with ThreadPoolExecutor(4) as threads:
                list(threads.map(assert_multiplies, [program] * 4))
            if generations > 1:
                in_a_child(generations - 1)
            status = 0
        finally:
            os._exit(status)

    for _ in range(10):
        in_a_child(2)


class _Straggler:
    """Keeps the exiting interpreter alive until the threads have asked for the GIL."""

    def __del__(self, sleep=time.sleep):
        sleep(0.3)


def exit_during_a_pass():
    device = new_device()
    program, memory = product(device), np.zeros(1 << 20, np.uint8)
    keep_busy(
        lambda: assert_multiplies(program),
        lambda: pack(device),
        lambda: device.stream(memory, True),
        program.take_profile,
    )
    sys.modules["straggler"] = _Straggler()


def exit_while_stalled(work):
    """Exits once a daemon thread's `work` has called `stall`, which keeps giving up the GIL."""
    has_stalled = threading.Event()

    def stall(*_, **__):
        has_stalled.set()
        while True:
            time.sleep(0.01)

    threading.Thread(target=work, args=[stall], daemon=True).start()
    assert has_stalled.wait(60)
    sys.modules["straggler"] = _Straggler()


def slow_to_free(size, stall):
    """Any map gives up the GIL while it is freed, but too briefly to meet an exit every time."""
    return type("SlowMap", (mmap.mmap,), {"__del__": stall})(-1, size)


def exit_while_a_matrix_is_freed():
    exit_while_stalled(lambda stall: _native.Matrix(LAYOUT, slow_to_free(LAYOUT.bytes, stall)))


def exit_while_a_program_is_freed():
    def work(stall):
        device = new_device()
        product(device, [(pack(device, slow_to_free(LAYOUT.bytes, stall)), [])])

    exit_while_stalled(work)


def exit_while_a_cache_is_freed():
    layout = _native.KvLayout(_native.KvType.float16, 1, 1, 32, 16)

    def work(stall):
        _native.KvCache(layout, 1, np.frombuffer(slow_to_free(layout.bytes(1), stall), np.uint8))

    exit_while_stalled(work)


def exit_during_a_conversion():
    device, wide = new_device(), np.zeros(1 << 22)

    def work():
        with suppress(TypeError):
            device.stream(wide, True)

    keep_busy(work)
    sys.modules["straggler"] = _Straggler()


SCENARIOS = {
    scenario.__name__: scenario
    for scenario in (
        dropped_parts,
        closed_memory,
        changed_permutation,
        threads_and_devices,
        recording_during_a_pass,
        fork_during_a_pass,
        exit_during_a_pass,
        exit_while_a_matrix_is_freed,
        exit_while_a_program_is_freed,
        exit_while_a_cache_is_freed,
        exit_during_a_conversion,
    )
}

if __name__ == "__main__":
    SCENARIOS[sys.argv[1]]()
    print("done")
