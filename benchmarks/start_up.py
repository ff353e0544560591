"""Two starts of a model, each in a new process: the seconds to the first token, and the memory.

usage: start_up.py MODEL [QUANTIZATION]
"""

import os
import subprocess
import sys
import tempfile
import time

START = """
import resource, sys, time
from forerun import LLM, SamplingParams
llm = LLM(sys.argv[2], quantization=(sys.argv[3:] or [None])[0])
prompt = {"prompt_token_ids": list(range(100, 132))}
llm.generate(prompt, SamplingParams(max_tokens=1), use_tqdm=False)
seconds = time.time() - float(sys.argv[1])
llm.generate(prompt, SamplingParams(max_tokens=16, ignore_eos=True), use_tqdm=False)
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
print(f"first token after {seconds:.2f} s, peak memory {peak / 1e9:.3f} GB", end="")
"""


def main():
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"FORERUN_CACHE_DIR": cache, "FORERUN_LOG_LEVEL": "WARNING"}
        for name in ("First start", "Second start"):
            command = [sys.executable, "-c", START, str(time.time()), *sys.argv[1:]]
            print(f"{name}: {subprocess.check_output(command, env=environment, text=True)}")
    if os.path.isfile(sys.argv[1]):
        print(f"The file has {os.path.getsize(sys.argv[1]) / 1e9:.3f} GB.")


if __name__ == "__main__":
    main()
