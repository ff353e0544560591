"""The memory of each process that holds a model, on one rank and on several.

usage: rank_memory.py MODEL [RANKS]

Each run is a new process on the CPU. What PyTorch and the engine take is measured with ranks that
have no model yet, and subtracted.
"""

import json
import os
import subprocess
import sys

RUN = """
import json, sys, psutil
from forerun import LLM, SamplingParams
from forerun.models.source import ModelSource

def resident():
    own = psutil.Process()
    return [process.memory_info().rss for process in (own, *own.children())]

load = ModelSource.load
def load_and_measure(*arguments):
    global before
    before = resident()
    return load(*arguments)
ModelSource.load = load_and_measure

llm = LLM(sys.argv[1], backend="torch", device="cpu", tensor_parallel_size=int(sys.argv[2]),
          num_speculative_tokens=0)
prompt = {"prompt_token_ids": list(range(100, 108))}
params = SamplingParams(temperature=0, max_tokens=2, ignore_eos=True)
llm.generate(prompt, params, use_tqdm=False)
print(json.dumps([before, resident()]))
"""


def measure(model: str, ranks: int) -> tuple[list[int], list[int]]:
    """Bytes in each rank before the weights are loaded, and after an answer."""
    command = [sys.executable, "-c", RUN, model, str(ranks)]
    environment = os.environ | {"FORERUN_LOG_LEVEL": "WARNING"}
    return tuple(json.loads(subprocess.check_output(command, env=environment)))


def main():
    model, count = sys.argv[1], int((sys.argv[2:] or [2])[0])
    runs = {ranks: measure(model, ranks) for ranks in (1, count)}
    (empty,), (full,) = runs[1]
    for ranks, (before, after) in runs.items():
        for rank, (start, end) in enumerate(zip(before, after, strict=True)):
            print(
                f"Rank {rank} of {ranks}: {end / 1e9:.2f} GB resident, of which the model takes "
                f"{(end - start) / 1e9:.2f} GB ({(end - start) / (full - empty):.0%})"
            )


if __name__ == "__main__":
    main()
