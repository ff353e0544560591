"""Runs the finished drafter, alone, in the real engine."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

from forerun.bench.timing import Timing, time_batch
from forerun.config.engine import EngineConfig
from forerun.doctor.probe import Stopwatch
from forerun.engine.loader import load_engine
from forerun.sampling.params import SamplingParams

_ANSWER_TOKENS = 64
_PLAIN_TOKENS = 12
_CHAIN = 2


def try_out(
    config: EngineConfig,
    drafter: Path,
    depth: int,
    prompts: Sequence[list[int]],
    seconds_left: Callable[[], float],
) -> list[str]:
    """Takes as many of the prompts as there is time for. Returns the findings, as sentences."""
    engine = load_engine(
        dataclasses.replace(
            config, speculative_model=str(drafter), default_drafters=False, disable_log_stats=True
        )
    )
    chain = min(depth, _CHAIN)
    watches = {chain: Stopwatch(), None: Stopwatch()}

    def timed(prompt: list[int], tokens: int, length: int | None) -> Timing:
        params = SamplingParams(
            temperature=0, max_tokens=tokens, num_speculative_tokens=length, ignore_eos=length == 0
        )
        engine.forget_drafter_prefills()
        return time_batch(
            engine, [engine.input_processor.request({"prompt_token_ids": prompt}, params)]
        )

    longest = 0.0
    for prompt in prompts:
        if (before := seconds_left()) < 1.5 * longest:
            break
        plain = timed(prompt, _PLAIN_TOKENS, 0)
        token_seconds = plain.decode_seconds / max(1, plain.decode_tokens)
        affordable = seconds_left() / (1.5 * len(watches) * max(token_seconds, 1e-6))
        if affordable < _PLAIN_TOKENS:
            break
        for length, watch in watches.items():
            watch.add(plain, timed(prompt, int(min(_ANSWER_TOKENS, affordable)), length))
        longest = max(longest, before - seconds_left())

    lines = []
    for length, watch in watches.items():
        if not watch.tokens:
            return ["There was no time or text left to try it; `forerun doctor` does that."]
        speed = watch.speed([])
        lines.append(
            f"In the engine, {f'in chains of {length}' if length else 'sized automatically'}: "
            f"{speed.tokens_per_step:.2f} tokens a step, at {speed.speedup:.2f} times the speed of "
            f"plain decoding (greedy, {watch.tokens} tokens for {len(watch.speedups)} held-out "
            "prompts)."
        )
    return lines
