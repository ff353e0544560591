"""Times the torch backend on the CPU against transformers' generate and assisted generation.

All four take each prompt in turn, greedily and in one dtype. No further prompt starts if it is
likely to end after --seconds. The draft model is the only drafter.
"""

import argparse
import time
from collections import Counter
from functools import partial

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from forerun import SamplingParams
from forerun.bench.timing import time_batch
from forerun.config.engine import EngineConfig
from forerun.engine.loader import load_engine

QUESTIONS = [
    "Explain how a bicycle gear works.",
    "Write a Python function that merges two sorted lists.",
    "Tell a short story about a lighthouse keeper.",
    "A train covers 150 km in 2.5 hours. Work out its speed, step by step.",
]


class StepTimes:
    """A streamer for `generate`, which hands it the prompt and then each step's tokens."""

    def __init__(self):
        self.steps = []

    def put(self, tokens):
        self.steps.append((time.perf_counter(), tokens.numel()))

    def end(self):
        pass


def run_transformers(model, drafter, prompt, tokens):
    """The answer, and the tokens and seconds after the first step."""
    ids, times = torch.tensor([prompt]), StepTimes()
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=False,
        max_new_tokens=tokens,
        assistant_model=drafter,
        streamer=times,
    )
    _, (first, _), *later = times.steps
    seconds = times.steps[-1][0] - first
    return output[0, len(prompt) :].tolist(), sum(count for _, count in later), seconds


def run_forerun(engine, length, prompt, tokens):
    engine.reset()
    params = SamplingParams(temperature=0, max_tokens=tokens, num_speculative_tokens=length)
    timing = time_batch(
        engine, [engine.input_processor.request({"prompt_token_ids": prompt}, params)]
    )
    return list(timing.outputs[0].outputs[0].token_ids), timing.decode_tokens, timing.decode_seconds


def contestants(args):
    config = EngineConfig(
        args.model,
        speculative_model=args.drafter,
        backend="torch",
        device="cpu",
        dtype=args.dtype,
        default_drafters=False,
        disable_log_stats=True,
    )
    engine = load_engine(config)
    model, drafter = (
        AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, args.dtype))
        for name in (args.model, args.drafter)
    )
    return {
        "transformers": partial(run_transformers, model, None),
        "forerun": partial(run_forerun, engine, 0),
        "transformers, assisted": partial(run_transformers, model, drafter),
        "forerun, with the drafter": partial(run_forerun, engine, None),
    }


def compare(args):
    deadline = time.perf_counter() + args.seconds
    runs, tokenizer = contestants(args), AutoTokenizer.from_pretrained(args.model)
    for run in runs.values():
        run([1], 3)

    totals = {name: Counter() for name in runs}
    for turn, question in enumerate(QUESTIONS):
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        names, answers, turn_started = list(runs), {}, time.perf_counter()
        for name in names[turn:] + names[:turn]:
            started = time.perf_counter()
            answers[name], tokens, seconds = runs[name](prompt, args.max_tokens)
            totals[name].update(tokens=tokens, seconds=seconds, prompts=1)
            totals[name].update(all_tokens=len(answers[name]), wall=time.perf_counter() - started)
        for name, answer in answers.items():
            totals[name]["same"] += answer == answers["transformers"]
        if 2 * time.perf_counter() - turn_started > deadline:
            break

    print(f"{args.model}, {args.dtype}, {torch.get_num_threads()} threads; tokens/s")
    print(f"{'':26}{'decoding':>9}{'with the prompt':>17}  answers like transformers'")
    for name, total in totals.items():
        decoding = total["tokens"] / total["seconds"] if total["tokens"] else float("nan")
        overall = total["all_tokens"] / total["wall"]
        print(f"{name:26}{decoding:9.2f}{overall:17.2f}  {total['same']} of {total['prompts']}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--drafter", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="bfloat16", choices=("bfloat16", "float32"))
    parser.add_argument("--max-tokens", type=int, default=48)
    parser.add_argument("--seconds", type=float, default=220)
    compare(parser.parse_args())


if __name__ == "__main__":
    main()
