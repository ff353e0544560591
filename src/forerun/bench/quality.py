"""How far a weight format moves the model's predictions from those in fp32."""

import dataclasses
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from forerun.bench.report import Report, setup_of
from forerun.config.engine import EngineConfig
from forerun.engine.engine import Engine
from forerun.engine.loader import load_engine
from forerun.errors import ForerunError

_ROWS_AT_ONCE = 64


def bench_quality(config: EngineConfig, text: str, most_tokens: int, window: int) -> Report:
    """Measures KL divergence, top-token agreement and perplexity against fp32.

    The text is scored in separate windows, with both models in memory.
    """
    config = dataclasses.replace(config, num_speculative_tokens=0)
    engine = load_engine(config)
    tokens = engine.tokenizer.encode(text)[:most_tokens]
    window = min(window, engine.input_processor.max_model_len)
    if len(tokens) < 2 or window < 2:
        raise ForerunError("There is too little text to score; give at least two tokens.")
    reference = load_engine(
        dataclasses.replace(config, dtype="float32", quantization=None, kv_cache_dtype="auto")
    )

    divergences, agreements, losses, reference_losses = [], [], [], []
    for start in range(0, len(tokens) - 1, window):
        piece = tokens[start : start + window + 1]
        expected = iter(piece[1:])
        for exact, ours in zip(_logprobs(reference, piece), _logprobs(engine, piece), strict=True):
            token = next(expected)
            divergences.append(float(np.exp(exact) @ (exact - ours)))
            agreements.append(exact.argmax() == ours.argmax())
            losses.append(-ours[token])
            reference_losses.append(-exact[token])
    row = {
        "tokens": len(divergences),
        "weights_GB": engine.target.weight_bytes / 1e9,
        "mean_KL": float(np.mean(divergences)),
        "same_top_token": float(np.mean(agreements)),
        "perplexity": float(np.exp(np.mean(losses))),
        "fp32_perplexity": float(np.exp(np.mean(reference_losses))),
    }
    return Report(setup_of(engine), [row])


def _logprobs(engine: Engine, tokens: list[int]) -> Iterator[NDArray[np.float64]]:
    """The distribution after each token but the last."""
    scratch = engine.scratch(len(tokens) - 1)
    for start in range(0, len(tokens) - 1, _ROWS_AT_ONCE):
        span = scratch.extend(tokens[:-1][start : start + _ROWS_AT_ONCE])
        logits = engine.runner.logits(engine.runner.forward([span]).hidden)
        for row in engine.runner.backend.to_numpy(logits):
            shifted = np.asarray(row, np.float64) - row.max()
            yield shifted - np.log(np.exp(shifted).sum())
