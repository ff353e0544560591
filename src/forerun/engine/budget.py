"""How many tokens a step may compute."""

from forerun.core.cost_model import BatchShape, CostModel
from forerun.engine.scheduler import Scheduler

# Streams, cancellations and Ctrl-C all wait for the step in progress.
_STEP_SECONDS = 1.2
_FIRST_ROWS = 64
# From 24 rows on a CPU's matrix products are near their full rate; past 512 nothing is gained.
_CHUNK_ROWS = (512, 384, 256, 192, 128, 96, 72, 60, 48, 36, 24)
MOST_PROMPT_ROWS = _CHUNK_ROWS[0]


def token_budget(fixed: int | None, scheduler: Scheduler, costs: CostModel) -> int:
    """The next step's `max_num_batched_tokens`.

    Unless it is fixed, it is a row for each decoding sequence and a prefill chunk that fits in
    `_STEP_SECONDS`.
    """
    if fixed:
        return fixed
    prefilling = [sequence for sequence in scheduler.running if not sequence.is_decoding]
    decoding = len(scheduler.running) - len(prefilling)
    if not costs.measured or not (prefilling or scheduler.waiting):
        return decoding + _FIRST_ROWS
    keys = max((sequence.computed for sequence in prefilling), default=0)
    for rows in _CHUNK_ROWS:
        if costs.seconds(BatchShape(decoding + rows, keys, keys * rows)) <= _STEP_SECONDS:
            return decoding + rows
    return decoding + max(_CHUNK_ROWS[-1], decoding)
