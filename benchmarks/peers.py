"""forerun beside other engines' servers, in one weight format. `make bench` runs this.

    peers.py PROMPTS.jsonl TEXT --quantization int8 --peer llama.cpp=http://127.0.0.1:8080 ...

The peers must already serve the same model. Give a name twice for its plain and its speculative
server: the better one counts. forerun's server is started here. The servers take turns.
TEXT is prose of at least 4,000 tokens.
"""

import argparse
import math
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from server import CHAT, COMPLETIONS, QUESTIONS, chat_body, checked, serving

from forerun.bench.client import Remote
from forerun.bench.quality import bench_quality
from forerun.bench.report import Report, processor_name
from forerun.bench.rows import bench_rows
from forerun.bench.serve import request_bodies, send_all
from forerun.checkpoints.repository import Repository
from forerun.checkpoints.tokenizer import Tokenizer
from forerun.config.engine import EngineConfig
from forerun.engine.loader import load_engine
from forerun.prompt_files import read_prompts
from forerun.utils.textfiles import read_text

OURS = "forerun"
GREEDY = {"temperature": 0, "max_tokens": 96}
PREFILL_TOKENS, PREFILL_ROUNDS = 512, 3
LONG_TOKENS = 4000
CROWD = 16


def ask(remote, path, body):
    return checked(remote.stream(path, body | {"model": remote.first_model()[0]}))


def pieces_of_text(args, tokens, count):
    tokenizer = Tokenizer(Repository(args.model))
    ids = tokenizer.encode(read_text(args.text))
    if len(ids) < tokens * count:
        raise SystemExit(f"{args.text} has {len(ids)} tokens, and {tokens * count} are needed.")
    return [tokenizer.decode(ids[at * tokens : (at + 1) * tokens]) for at in range(count)]


def decoding_rates(servers, bodies):
    """Each server's tokens a second between its first and last token, and our own answers."""
    rounds = [[ask(remote, CHAT, body) for _, remote in servers] for body in bodies]
    if any(all(len(t.arrivals) == 1 for t in own) for own in zip(*rounds, strict=True)):
        raise SystemExit("A server sent each answer in one piece, so its decoding cannot be timed.")
    rates = [
        sum(trace.tokens - 1 for trace in traces)
        / sum(trace.arrivals[-1] - trace.arrivals[0] for trace in traces)
        for traces in zip(*rounds, strict=True)
    ]
    return rates, [traces[0].text for traces in rounds]


def decode(args, servers):
    records = read_prompts(args.prompts)
    bodies = request_bodies(records, len(records), True, GREEDY)
    rates, answers = decoding_rates(servers, bodies)
    plain = [body | {"num_speculative_tokens": 0} for body in bodies]
    if decoding_rates(servers[:1], plain)[1] != answers:
        raise SystemExit("Speculation changed one of forerun's answers.")
    return rates


def prefill(args, servers):
    bodies = [
        {"prompt": text, "temperature": 0, "max_tokens": 1}
        for text in pieces_of_text(args, PREFILL_TOKENS, PREFILL_ROUNDS + 1)[1:]
    ]
    rounds = [
        [ask(remote, COMPLETIONS, body).arrivals[0] for _, remote in servers] for body in bodies
    ]
    return [PREFILL_TOKENS * PREFILL_ROUNDS / sum(times) for times in zip(*rounds, strict=True)]


def long_context(args, servers):
    [text] = pieces_of_text(args, LONG_TOKENS, 1)
    question = f"{text}\n\nWrite a long essay on what these texts have in common."
    return decoding_rates(servers, [chat_body(question, **GREEDY)])[0]


def crowd(args, servers):
    """Each server's tokens a second with many streams, the short prompts' prefill included."""
    rates = []
    for _, remote in servers:
        model = remote.first_model()[0]
        bodies = [chat_body(question, model=model, **GREEDY) for question in QUESTIONS[:CROWD]]
        started = time.perf_counter()
        traces = send_all(remote, CHAT, bodies, math.inf, None, 0)
        rates.append(sum(checked(t).tokens for t in traces) / (time.perf_counter() - started))
    return rates


CONTESTS = {"decode": decode, "prefill": prefill, "long-context": long_context, "crowd": crowd}


def contest_rows(args, options):
    with ExitStack() as stack:
        ours = OURS, stack.enter_context(serving(args.model, options))
        for _, remote in [ours, *args.peer, *args.batch_peer]:
            ask(remote, CHAT, chat_body("Say hello.", temperature=0, max_tokens=8))
        for part in filter(CONTESTS.__contains__, args.parts):
            servers = [ours, *(args.batch_peer if part == "crowd" else args.peer)]
            best = defaultdict(float)
            for (name, _), rate in zip(servers, CONTESTS[part](args, servers), strict=True):
                best[name] = max(best[name], rate)
            for name, rate in best.items():
                ratio = None if name == OURS else best[OURS] / rate
                yield {"measure": part, "engine": name, "tokens/s": rate, "our_lead": ratio}


def share_outside_kernels(engine, records):
    """The share of decoding time that is spent outside the kernels, as sampling is."""
    runners = [engine.runner, engine.drafters[-1].runner]
    inside = whole = 0.0
    for record in records:
        steps = engine.run([record.request(engine.input_processor, GREEDY)])
        next(filter(None, steps))
        for runner in runners:
            runner.take_profile()
        started = time.perf_counter()
        list(steps)
        whole += time.perf_counter() - started
        inside += sum(sum(runner.take_profile().values()) for runner in runners)
    return 1 - inside / whole


def own_notes(args, options):
    if "kernels" in args.parts:
        engine = load_engine(EngineConfig(args.model, disable_log_stats=True, **options))
        share = bench_rows(engine, [1], context=32, iterations=15).rows[0]["share_of_bandwidth"]
        yield f"Plain decoding reads the weights at {share:.0%} of the measured bandwidth."
        outside = share_outside_kernels(engine, read_prompts(args.prompts)[::3])
        yield f"While speculating, {outside:.1%} of the time is spent outside the kernels."
    if "quality" in args.parts:
        config = EngineConfig(args.model, quantization=args.quantization)
        [row] = bench_quality(config, read_text(args.text), 2048, 512).rows
        yield f"The mean KL from fp32 is {row['mean_KL']:.4f}, at {row['weights_GB']:.3f} GB."


def peer(text):
    name, _, address = text.partition("=")
    return name, Remote(address)


def compare(args):
    options = {"speculative_model": args.speculative_model, "threads": args.threads}
    options |= {"quantization": args.quantization} if args.quantization else {}
    setup = {"model": args.model, **options, "processor": processor_name()}
    if CONTESTS.keys() & args.parts:
        Report(setup, list(contest_rows(args, options))).print()
    for note in own_notes(args, options):
        print(note)


def main():
    parts = [*CONTESTS, "kernels", "quality"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("prompts")
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--speculative-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantization", choices=("int8", "int4"))
    parser.add_argument("--threads", type=int, default=2)
    for flag, slots in (("--peer", "one slot"), ("--batch-peer", f"{CROWD} slots")):
        parser.add_argument(
            flag, type=peer, action="append", default=[], metavar="NAME=URL", help=f"with {slots}"
        )
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    compare(parser.parse_args())


if __name__ == "__main__":
    main()
