"""Each request's decoding speed over plain decoding, finely enough to show a loss of 2%.

    per_request.py MODEL --prompts FILE [--fresh] [any of the engine's flags]

An engine with drafts and one without share their threads and take turns step by step, so the
machine's noise hits them alike. A request's figure is the median of its runs.
"""

import argparse
import time
from dataclasses import replace
from statistics import geometric_mean, median

from forerun.cli.flags import add_engine_flags, config_from
from forerun.config.engine import EngineConfig
from forerun.engine.engine import Engine
from forerun.engine.loader import load_engine, open_target
from forerun.prompt_files import PromptRecord, read_prompts


def speed_up(plain: Engine, drafting: Engine, records: list[PromptRecord], tokens: int) -> float:
    """Over the steps after the prefill. The engine that is behind goes next."""
    sampling = {"temperature": 0, "max_tokens": tokens, "min_tokens": tokens}
    requests, seconds, made = {}, {}, {}
    for engine in plain, drafting:
        engine.reset()
        requests[engine] = [each.request(engine.input_processor, sampling) for each in records]
        for request in requests[engine]:
            engine.add(request)
        while not all(request.metrics.first_token_time for request in requests[engine]):
            engine.step()
        seconds[engine], made[engine] = 0.0, 0
    while busy := [engine for engine in made if engine.busy]:
        engine = min(busy, key=made.__getitem__)
        started, before = time.perf_counter(), engine.tokens_computed
        engine.step()
        seconds[engine] += time.perf_counter() - started
        made[engine] += engine.tokens_computed - before
    answers = [[r.output().outputs[0].token_ids for r in own] for own in requests.values()]
    if answers[0] != answers[1]:
        raise SystemExit("Speculation changed an answer.")
    return (made[drafting] / seconds[drafting]) / (made[plain] / seconds[plain])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--prompts", required=True)
    parser.add_argument("--fresh", action="store_true", help="each request is its engine's first")
    parser.add_argument("--tokens", type=int, default=32, help="in an answer")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--concurrency", type=int, default=1)
    add_engine_flags(parser)
    args = parser.parse_args()

    config = config_from(args)
    target = open_target(config)

    def engine_for(own: EngineConfig) -> Engine:
        return load_engine(own, replace(target, config=own))

    plain = engine_for(replace(config, speculative_model=None, num_speculative_tokens=0))
    records, size = read_prompts(args.prompts), args.concurrency
    batches = [records[at : at + size] for at in range(0, len(records), size)]
    runs: list[list[float]] = [[] for _ in batches]
    for _ in range(args.runs):
        for index, batch in enumerate(batches):
            if args.fresh or not index:
                drafting = engine_for(config)
            runs[index].append(speed_up(plain, drafting, batch, args.tokens))
    typical = [median(own) for own in runs]
    print("Each request:", *(f"{ratio:.3f}" for ratio in typical))
    print(f"Mean {geometric_mean(typical):.3f}, worst {min(typical):.3f} times plain")


if __name__ == "__main__":
    main()
