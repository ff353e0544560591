"""Times the default drafters and the planner, without a pass of the model, at a long context.

    planning.py MODEL TEXT_FILE

The model only gives its tokenizer and sizes. The text's first 8,000 tokens are the prompt, and
the next 150 stand in for the answer.
"""

import sys
import time
from pathlib import Path

from forerun import SamplingParams
from forerun.config.engine import EngineConfig
from forerun.core.cost_model import BatchShape
from forerun.engine.loader import load_engine
from forerun.speculation.planning.planner import StepLoad
from forerun.utils.textfiles import read_text

CONTEXT, STEPS = 8000, 150


def main() -> None:
    model, path = sys.argv[1:]
    engine = load_engine(EngineConfig(model))
    speculator = engine.speculator
    tokens = engine.tokenizer.encode(read_text(Path(path)))[: CONTEXT + STEPS]
    if len(tokens) < CONTEXT + STEPS:
        sys.exit(f"{path} has {len(tokens)} tokens, and {CONTEXT + STEPS} are needed.")
    params = SamplingParams(temperature=0, max_tokens=None)
    request = engine.input_processor.request({"prompt_token_ids": tokens[:CONTEXT]}, params)
    sequence, load = request.choices[0].sequence, StepLoad(BatchShape(1, CONTEXT, CONTEXT), 1, 1)
    for _ in range(2):  # the plain steps that an engine starts with
        speculator.planner.costs.record(load.shape, 0.1)
        speculator.planner.record_step(load, 1, 0.1)

    rows, started = 0, time.perf_counter()
    for token in tokens[CONTEXT:]:
        sequence.tokens.append(token)
        tree = speculator.draft([sequence], load, lambda _, wanted: wanted).trees[sequence]
        rows += len(tree.rows) - 1
    seconds = time.perf_counter() - started
    print(f"{1000 * seconds / STEPS:.2f} ms a step, for {rows / STEPS:.1f} draft rows a step")


if __name__ == "__main__":
    main()
