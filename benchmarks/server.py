"""The server's three benchmarks. Each starts its own server.

python benchmarks/server.py overhead|crowd|long-prompt MODEL [--speculative-model D] [--plain]
"""

import argparse
import math
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from statistics import median, quantiles

from forerun import LLM, SamplingParams
from forerun.bench.client import Remote
from forerun.bench.datasets import random_records
from forerun.bench.serve import send_all

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
TOPICS = ("tides", "bread", "chess", "vaccines", "bridges", "jazz", "compilers", "bees")
TASKS = (
    "Explain {} to a child.",
    "Write a poem about {}.",
    "List five facts about {}.",
    "Write a short history of {}.",
    "What do people get wrong about {}?",
    "Write a quiz on {}.",
    "Tell a story that involves {}.",
    "Write an email that proposes a talk on {}.",
)
QUESTIONS = [TASKS[i % 8].format(TOPICS[(i + i // 8) % 8]) for i in range(64)]


@contextmanager
def serving(model, options):
    flags = [f"--{name}={value}" for name, value in options.items()]
    command = [sys.executable, "-m", "forerun", "serve", model, "--port=0", *flags]
    command.append("--disable-uvicorn-access-log")
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stderr:
                print(line, end="", file=sys.stderr)
                if match := re.search(r"Serving at (\S+) ", line):
                    yield Remote(match[1])
                    return
            sys.exit("The server did not start.")
        finally:
            process.terminate()


def chat_body(question, **sampling):
    return {"messages": [{"role": "user", "content": question}], **sampling}


def checked(trace):
    if trace.error:
        sys.exit(f"A request failed: {trace.error}")
    return trace


def overhead(remote, args, options):
    """Times one stream against `LLM`, to the last token, in pairs of alternating order."""
    llm = LLM(args.model, **options)
    sampling = {"temperature": 0, "max_tokens": args.tokens, "ignore_eos": True}

    def offline(body):
        (output,) = llm.chat(body["messages"], SamplingParams(**sampling), use_tqdm=False)
        return output.outputs[0].text

    def served(body):
        return checked(remote.stream(CHAT, body)).text

    pairs = []
    for index, question in enumerate(QUESTIONS[: args.pairs + 1]):
        seconds, texts = {}, set()
        for run in (offline, served) if index % 2 else (served, offline):
            started = time.perf_counter()
            texts.add(run(chat_body(question, **sampling)))
            seconds[run] = time.perf_counter() - started
        if len(texts) > 1:
            sys.exit("The server's text differs from the offline text.")
        pairs.append((seconds[offline], seconds[served]))
    pairs = pairs[1:]  # the first warms both up
    speeds = [len(pairs) * args.tokens / sum(column) for column in zip(*pairs, strict=True)]
    low, middle, high = quantiles([alone / through for alone, through in pairs])
    print(f"Offline {speeds[0]:.1f} tokens/s, served {speeds[1]:.1f}: {speeds[1] / speeds[0]:.1%}.")
    print(f"Pairs: median {middle:.1%}, quartiles {low:.1%} and {high:.1%}.")


def crowd(remote, args, options):
    """Runs 64 streams at once, half of them sampled, and then each alone with speculation off."""
    bodies = [
        chat_body(question, temperature=0.8 * (i % 2), seed=i, max_tokens=args.tokens)
        for i, question in enumerate(QUESTIONS)
    ]
    started = time.perf_counter()
    traces = list(map(checked, send_all(remote, CHAT, bodies, math.inf, None, seed=0)))
    speed = sum(trace.tokens for trace in traces) / (time.perf_counter() - started)
    alone = [checked(remote.stream(CHAT, body | {"num_speculative_tokens": 0})) for body in bodies]
    same = sum(a.text == b.text for a, b in zip(traces, alone, strict=True))
    print(f"{same} of {len(bodies)} texts are the same as alone; {speed:.0f} tokens/s together.")


def long_prompt(remote, args, options):
    """The pauses of two running streams during a long prompt's prefill."""
    (record,) = random_records(1, args.words, seed=0)
    with ThreadPoolExecutor() as pool:
        sampling = {"temperature": 0, "max_tokens": args.tokens, "ignore_eos": True}
        streams = [
            pool.submit(remote.stream, CHAT, chat_body(question, **sampling))
            for question in QUESTIONS[:2]
        ]
        time.sleep(args.delay)
        long = checked(remote.stream(COMPLETIONS, record.fields | {"max_tokens": 1}))
    arrivals = [checked(stream.result()).arrivals for stream in streams]
    end = args.delay + long.arrivals[0]
    if any(own[0] > args.delay or own[-1] < end for own in arrivals):
        sys.exit("The streams did not span the long prompt; raise --delay or --tokens.")
    pauses = [b - a for own in arrivals for a, b in pairwise(own) if b > args.delay and a < end]
    print(f"A prompt of {long.usage['prompt_tokens']} tokens took {long.arrivals[0]:.1f} s.")
    print(f"Pauses meanwhile: median {median(pauses):.2f} s, longest {max(pauses):.2f} s.")


def main():
    kinds = {"overhead": overhead, "crowd": crowd, "long-prompt": long_prompt}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=kinds)
    parser.add_argument("model")
    parser.add_argument("--speculative-model")
    parser.add_argument("--plain", action="store_true", help="turn speculation off")
    parser.add_argument("--tokens", type=int, default=64, help="of each answer")
    parser.add_argument("--pairs", type=int, default=12, help="for overhead")
    parser.add_argument("--words", type=int, default=1500, help="of the long prompt")
    parser.add_argument("--delay", type=float, default=1, help="seconds before the long prompt")
    args = parser.parse_args()
    options = {"speculative_model": args.speculative_model} if args.speculative_model else {}
    options |= {"num_speculative_tokens": 0} if args.plain else {}
    with serving(args.model, options) as remote:
        kinds[args.kind](remote, args, options)


if __name__ == "__main__":
    main()
