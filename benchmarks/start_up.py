"""Two starts of a model, each in a new process: the seconds to load it, and the peak memory.

usage: start_up.py MODEL [QUANTIZATION]
"""

import os
import subprocess
import sys
import tempfile

START = """
import resource, sys, time
started = time.perf_counter()
from forerun import LLM, SamplingParams
llm = LLM(sys.argv[1], quantization=(sys.argv[2:] or [None])[0])
seconds = time.perf_counter() - started
prompt = {"prompt_token_ids": list(range(100, 132))}
llm.generate(prompt, SamplingParams(max_tokens=16, ignore_eos=True), use_tqdm=False)
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
print(f"loaded in {seconds:.1f} s, peak memory {peak / 1e9:.2f} GB")
"""


def main():
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"FORERUN_CACHE_DIR": cache, "FORERUN_LOG_LEVEL": "WARNING"}
        for name in ("First start", "Second start"):
            command = [sys.executable, "-c", START, *sys.argv[1:]]
            print(f"{name}: {subprocess.check_output(command, env=environment, text=True)}", end="")


if __name__ == "__main__":
    main()
