"""Our perplexity on GGUF files beside llama.cpp's, scored as its llama-perplexity does.

usage: gguf_perplexity.py LLAMA_PERPLEXITY TEXT_FILE CHUNKS GGUF_FILE...
"""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np

from forerun.config.engine import EngineConfig
from forerun.engine.loader import load_engine
from forerun.utils.textfiles import read_text

CHUNK = 512  # tokens, of which the second half is scored


def ours(model, text_file, chunks):
    engine = load_engine(EngineConfig(model, num_speculative_tokens=0))
    runner, tokenizer = engine.runner, engine.tokenizer
    tokens, opening = tokenizer.encode(read_text(Path(text_file))), tokenizer.encode("")
    losses = []
    for start in range(0, chunks * CHUNK, CHUNK):
        chunk = opening + tokens[start + len(opening) : start + CHUNK]
        hidden = runner.forward([engine.scratch(CHUNK).extend(chunk)]).hidden
        logits = runner.logits(hidden[CHUNK // 2 : -1])
        for row, token in zip(logits, chunk[CHUNK // 2 + 1 :], strict=True):
            losses.append(-runner.backend.logprobs(row, token, 0)[0])
    return float(np.exp(np.mean(losses)))


def theirs(program, model, text_file, chunks):
    command = [program, "-m", model, "-f", text_file, "-c", str(CHUNK), "--chunks", str(chunks)]
    log = subprocess.check_output([*command, "--no-escape"], stderr=subprocess.STDOUT, text=True)
    return float(re.search(r"Final estimate: PPL = ([\d.]+)", log)[1])


def main():
    program, text_file, chunks, *models = sys.argv[1:]
    for model in models:
        expected = theirs(program, model, text_file, int(chunks))
        found = ours(model, text_file, int(chunks))
        print(
            f"{model}: {found:.3f}, llama.cpp {expected:.3f}, {found / expected - 1:+.2%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
