"""The seconds to the first token for a long system prompt: cold, and from disk after a restart.

usage: prefix_restart.py MODEL [QUANTIZATION] [TOKENS]

Each start is a new process. Before a restart the files are dropped from the system's cache. The
request comes at once, as a script's does, or after a pause, as a server's does.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

PAUSES = (0, 0, 3)  # seconds, for each restart
START = """
import json, random, sys, time
from forerun import LLM, SamplingParams
model, quantization, tokens, folder, seed, pause = sys.argv[1:]
llm = LLM(model, quantization=quantization, prefix_cache_dir=folder, disable_log_stats=True)
ids = range(10, len(llm.get_tokenizer()))
system = random.Random(0).choices(ids, k=int(tokens))
prompt = {"prompt_token_ids": system + random.Random(seed).choices(ids, k=16)}
params = SamplingParams(max_tokens=1, temperature=0, logprobs=0)
time.sleep(float(pause))
started = time.perf_counter()
[output] = llm.generate(prompt, params, use_tqdm=False)
seconds = time.perf_counter() - started
print(json.dumps([seconds, output.num_cached_tokens, output.outputs[0].cumulative_logprob]))
"""


def forget(files):
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            if hasattr(os, "posix_fadvise"):
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main():
    given = sys.argv[1:]
    model, quantization, tokens = given + [None, "none", "6000"][len(given) :]
    environment = {"FORERUN_LOG_LEVEL": "WARNING"} | os.environ
    # Not the usual temporary folder, which may lie in memory.
    with tempfile.TemporaryDirectory(dir=".") as folder:

        def start(seed, pause):
            arguments = model, quantization, tokens, folder, str(seed), str(pause)
            command = [sys.executable, "-c", START, *arguments]
            return json.loads(subprocess.check_output(command, env=environment))

        cold, _, logprob = start(0, 0)
        files = list(Path(folder).rglob("*.prefix"))
        size = sum(path.stat().st_size for path in files)
        print(f"Cold: {cold:.2f} s, which left {size / 1e9:.2f} GB on disk")
        # Each has a question of its own, but the last has the first one's, to compare the bits.
        for seed, pause in enumerate(PAUSES, 1 - len(PAUSES)):
            forget(files)
            seconds, cached, last = start(seed, pause)
            print(
                f"Restart, {pause} s idle: {seconds:.2f} s, {cold / seconds:.1f} times sooner, "
                f"{cached} tokens cached"
            )
        print(f"The same logprob as cold: {last == logprob}")


if __name__ == "__main__":
    main()
