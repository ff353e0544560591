"""Times the host's part of a step on the torch backend, with the device's work left out.

    host_time.py MODEL TEXT_FILE [--profile CASE]

The model gives only its tokenizer and sizes. A stand-in for the device packs each pass's metadata
as the kernels need it, and answers with the text's next token. It tells the planner that a pass
took what an 8B model's does on an H100.
"""

import argparse
import cProfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import torch

from forerun import SamplingParams
from forerun.backends.torch import sampling
from forerun.backends.torch.batch import Batch
from forerun.backends.torch.kernels import layout
from forerun.config.engine import EngineConfig
from forerun.engine.loader import load_engine
from forerun.models.runner import HiddenStates
from forerun.utils.textfiles import read_text

PROMPT, STEPS = 256, 64
PASS_SECONDS, FREE_ROWS = 0.0055, 128
# The batch, the sampling options, and whether the default drafters run.
CASES = [
    (1, {}, False),
    (1, {}, True),
    (128, {}, False),
    (128, {"logprobs": 5}, False),
    (128, {}, True),
]


class StandIn:
    """Replaces an engine's passes and sampling. A row's hidden state is its position."""

    def __init__(self, engine, text):
        self.device_seconds = 0.0
        self._cache, self._text = engine.runner.cache, np.array(text, np.float32)
        engine.runner.forward, engine.runner.logits = self.forward, lambda hidden, _: hidden
        engine.runner.backend.queue.gumbel_max = self.leaders
        sampling.logits_and_ranks = lambda logits, tokens: torch.ones(len(logits), 2)
        engine.speculator.clock = lambda: time.thread_time() + self.device_seconds

    def forward(self, spans):
        batch = Batch(spans, self._cache, torch.device("cpu"))
        rows = len(batch.token_ids)
        layout.pack(batch, rows)
        self.device_seconds += PASS_SECONDS * max(1, rows / FREE_ROWS)
        positions = np.array(batch.position_ids, np.float32)[:, None]
        return HiddenStates(torch.from_numpy(positions), [])

    def leaders(self, logits, metadatas, count):
        table = np.zeros((len(logits), 2 * count + 1), np.float32)
        places = logits.numpy().astype(int) + 1 + np.arange(count)
        table[:, :-1:2] = self._text[places % len(self._text)]
        table[:, 1::2] = -0.7 * np.arange(1, count + 1)
        return torch.from_numpy(table)


def step_seconds(engine, text, batch, options, drafts):
    """The host's time in each step of a full batch."""
    length = None if drafts else 0
    settings = {"temperature": 0, "max_tokens": STEPS, "num_speculative_tokens": length}
    params = SamplingParams(ignore_eos=True, **settings | options)
    for _ in range(batch):
        engine.add(engine.input_processor.request({"prompt_token_ids": text[:PROMPT]}, params))
    seconds = []
    while engine.busy:
        started = time.thread_time()
        if len(engine.step()) == batch:
            seconds.append(time.thread_time() - started)
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--profile", type=int, metavar="CASE", help="profile this case alone")
    args = parser.parse_args()
    options = {"backend": "torch", "device": "cpu", "threads": 1, "disable_log_stats": True}
    engine = load_engine(
        EngineConfig(args.model, max_model_len=PROMPT + STEPS, max_num_seqs=128, **options)
    )
    text = engine.tokenizer.encode(read_text(args.text))[: PROMPT + 2 * STEPS]
    StandIn(engine, text)
    if args.profile is not None:
        scope = {"run": lambda: step_seconds(engine, text, *CASES[args.profile])}
        cProfile.runctx("run()", scope, {}, sort="tottime")
        return
    for batch, options, drafts in CASES:
        seconds = [s for _ in range(3) for s in step_seconds(engine, text, batch, options, drafts)]
        name = f"batch {batch}, {'default drafters' if drafts else 'plain'}"
        name += "".join(f", {key}={value}" for key, value in options.items())
        print(f"{name}: {1000 * median(seconds):.2f} ms a step")


if __name__ == "__main__":
    main()
