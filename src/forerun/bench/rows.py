"""What one pass costs against its row count, beside the memory bandwidth."""

import time
from collections.abc import Sequence
from statistics import median

from forerun.bench.report import Report, setup_of
from forerun.engine.engine import Engine
from forerun.errors import OptionError

ROW_COUNTS = (1, 2, 3, 4, 5, 6, 8, 12, 16)


def bench_rows(
    engine: Engine, row_counts: Sequence[int], context: int, iterations: int, profile: bool = False
) -> Report:
    """Times a pass of the target at each row count.

    A pass verifies a chain after `context` tokens, and computes logits for every row. Its time
    includes bringing recurrent states up to the chain's end.
    """
    runner = engine.runner
    row_counts = sorted({1, *row_counts})
    length = context + row_counts[-1]
    if length > engine.input_processor.max_model_len:
        raise OptionError(f"{length} tokens exceed the model's context; lower --context or --rows.")
    scratch = engine.scratch(length)
    tokens = [index % runner.model.vocab_size for index in range(length)]
    for start in range(0, context, 256):
        runner.forward([scratch.extend(tokens[start : min(context, start + 256)])])

    # Row counts and the bandwidth take turns, so that a drift of the machine hits them alike.
    seconds: dict[int, list[float]] = {count: [] for count in row_counts}
    profiles, counts = {}, {}
    bandwidths = []
    for _ in range(iterations):
        bandwidths.append(runner.backend.bandwidth())
        for count in row_counts:
            runner.take_profile()
            started = time.perf_counter()
            runner.logits(runner.forward([scratch.draft(tokens[:count])]).hidden)
            scratch.replay(count)
            runner.backend.wait()
            seconds[count].append(time.perf_counter() - started)
            profiles[count] = runner.take_profile()
            counts[count] = runner.last_pass()

    bandwidth = median(bandwidths)
    # Of a mixture, only the experts that were chosen are read.
    read = {count: own.weight_bytes or engine.target.weight_bytes for count, own in counts.items()}
    typical = {count: median(times) for count, times in seconds.items()}
    rows = [
        {
            "rows": count,
            "ms": 1000 * taken,
            "times_one_row": taken / typical[1],
            "weights_GB_per_s": read[count] / taken / 1e9,
            "share_of_bandwidth": read[count] / taken / bandwidth,
            "barriers": counts[count].barriers or None,
            **{f"{name}_ms": 1000 * part for name, part in profiles[count].items() if profile},
        }
        for count, taken in typical.items()
    ]
    curves = {"pass_ms": {row["rows"]: row["ms"] for row in rows}, "bandwidth": bandwidth}
    return Report(setup_of(engine), rows, [f"Memory reads at {bandwidth / 1e9:.1f} GB/s."], curves)
