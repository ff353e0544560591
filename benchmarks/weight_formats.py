"""Decoding speed for each byte of weights, against a float model quantized to our own int4.

usage: weight_formats.py FLOAT_MODEL OTHER_MODEL...
"""

import sys
import time
from statistics import median

from forerun.config.engine import EngineConfig
from forerun.engine.loader import load_engine

ROUNDS, STEPS, CONTEXT = 12, 4, 32


def step_seconds(runner, scratch):
    started = time.perf_counter()
    runner.logits(runner.forward([scratch.draft([5])]).hidden)
    return time.perf_counter() - started


def main():
    reference, *others = sys.argv[1:]
    configs = [EngineConfig(reference, quantization="int4", num_speculative_tokens=0)]
    configs += [EngineConfig(name, num_speculative_tokens=0) for name in others]
    engines = list(map(load_engine, configs))
    scratches = {engine: engine.scratch(CONTEXT + 1) for engine in engines}
    for engine in engines:
        engine.runner.forward([scratches[engine].extend(range(CONTEXT))])

    # The models take turns, so that a drift of the machine hits them alike.
    seconds = [[] for _ in engines]
    for _ in range(ROUNDS):
        for engine, times in zip(engines, seconds, strict=True):
            times += [step_seconds(engine.runner, scratches[engine]) for _ in range(STEPS)]

    sizes = [engine.target.weight_bytes for engine in engines]
    rates = [size / median(times) for size, times in zip(sizes, seconds, strict=True)]
    for engine, size, rate in zip(engines, sizes, rates, strict=True):
        print(
            f"{engine.target.source.name} ({engine.target.weight_format}): {size / 1e9:.2f} GB, "
            f"{rate / size:.1f} tokens/s, {rate / 1e9:.1f} GB/s, {rate / rates[0]:.2f} of int4's"
        )


if __name__ == "__main__":
    main()
