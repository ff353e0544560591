"""Times several drafters against plain decoding, in turns, on one loaded target.

The method is that of `forerun bench speculation`, which takes one drafter at a time. Each SETUP is
a JSON object of engine options; {} is the default drafters.

    drafters.py MODEL PROMPTS.jsonl '{}' '{"speculative_model": "[self]"}' --quantization int8
"""

import argparse
import dataclasses
import json
from collections import Counter

from forerun.bench.timing import take_turns
from forerun.config.spellings import engine_config
from forerun.engine.engine import Engine
from forerun.engine.loader import load_engine
from forerun.engine.request import Request
from forerun.prompt_files import PromptRecord, read_prompts
from forerun.speculation.drafter_spec import DrafterResources
from forerun.speculation.drafters.catalog import DrafterSelection
from forerun.speculation.speculator import Speculator

PLAIN = '{"num_speculative_tokens": 0}'


def speculator_for(engine: Engine, options: dict[str, object]) -> Speculator:
    config = engine_config(options)
    target = dataclasses.replace(engine.target, config=config)
    pool = engine.scheduler.pool
    drafter_set = DrafterSelection(target).build(
        DrafterResources(engine.runner, pool.count, pool.new_valid_slots)
    )
    costs = target.cost_model(target.footprint(target.source, target.precision))
    return Speculator(
        config, drafter_set, engine.speculator.rule, costs, engine.input_processor.vocab_size
    )


def main(args: argparse.Namespace) -> None:
    shared = {"model": args.model, "quantization": args.quantization, "disable_log_stats": True}
    engine = load_engine(engine_config(shared | json.loads(PLAIN)))
    setups = [PLAIN, *args.setups]
    speculators = {setup: speculator_for(engine, shared | json.loads(setup)) for setup in setups}

    def requests_for(batch: list[PromptRecord], setup: str) -> list[Request]:
        engine.speculator = speculators[setup]
        sampling = {"temperature": args.temperature, "seed": 0, "max_tokens": args.max_tokens}
        return [record.request(engine.input_processor, sampling) for record in batch]

    warm_up = [PromptRecord("", {"prompt": "Say hello.", "max_tokens": 8})]
    next(take_turns(engine, [warm_up], setups, requests_for))

    records, size = read_prompts(args.prompts), args.concurrency
    batches = [records[at : at + size] for at in range(0, len(records), size)]
    totals: dict[str, Counter[str]] = {setup: Counter() for setup in setups}
    for timings in take_turns(engine, batches, setups, requests_for):
        for setup, timing in timings.items():
            totals[setup].update(tokens=timing.decode_tokens, seconds=timing.decode_seconds)
            for ours, plain in zip(timing.outputs, timings[PLAIN].outputs, strict=True):
                totals[setup]["same"] += ours.outputs[0].token_ids == plain.outputs[0].token_ids

    rates = {setup: total["tokens"] / total["seconds"] for setup, total in totals.items()}
    for setup, rate in rates.items():
        same = f"{totals[setup]['same']} of {len(records)} the same"
        print(f"{rate:6.2f} tokens/s  {rate / rates[PLAIN]:.3f}x  {same}  {setup}")
        for line in speculators[setup].monitor.stats.describe_drafters():
            print(f"{'':17}{line}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("prompts")
    parser.add_argument("setups", nargs="+", metavar="SETUP")
    parser.add_argument("--quantization")
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--concurrency", type=int, default=1)
    main(parser.parse_args())
