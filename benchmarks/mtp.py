"""What a model's own drafter costs: a draft token, the wait for the first token, and decoding.

The first two do not depend on the weights. With a random MTP layer the third is the price of
finding out that it does not pay.
"""

import argparse
import random
import time
from statistics import median

from forerun import LLM, SamplingParams

CHAIN = 4


def seconds_of(llm, prompt, tokens, length=None):
    params = SamplingParams(
        temperature=0, max_tokens=tokens, ignore_eos=True, num_speculative_tokens=length
    )
    started = time.perf_counter()
    llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)
    return time.perf_counter() - started


def draft_and_step_seconds(llm, prompt, steps):
    """The seconds of one pass of the drafter, sampling included, and those of a plain step."""
    engine = llm._engine
    [drafter] = engine.drafters
    passes, run_pass = [], drafter.expand

    def timed(batch, frontier):
        started = time.perf_counter()
        run_pass(batch, frontier)
        passes.append(time.perf_counter() - started)

    drafter.expand = timed
    seconds_of(llm, prompt, steps + 1, CHAIN)
    plain = (seconds_of(llm, prompt, steps + 1, 0) - seconds_of(llm, prompt, 1, 0)) / steps
    return median(passes), plain


def decoding_seconds(engines, prompt, tokens):
    """Each engine's time for one answer. They take turns step by step, so noise hits them alike."""
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, frequency_penalty=1)
    for engine in engines:
        engine.add(engine.input_processor.request({"prompt_token_ids": prompt}, params))
        engine.step()
    seconds = [0.0] * len(engines)
    while any(engine.busy for engine in engines):
        for index, engine in enumerate(engines):
            started = time.perf_counter()
            engine.step()
            seconds[index] += time.perf_counter() - started
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--drafter", default="mtp", help="such as a Gemma 4 assistant")
    parser.add_argument("--quantization")
    parser.add_argument("--prompt-tokens", type=int, default=256)
    parser.add_argument("--prompts", type=int, default=3, help="0 skips the first token")
    parser.add_argument("--max-tokens", type=int, default=256, help="0 skips decoding")
    parser.add_argument("--steps", type=int, default=8, help="for timing a draft token")
    args = parser.parse_args()

    options = {"quantization": args.quantization, "enable_prefix_caching": False}
    options |= {"max_model_len": args.prompt_tokens + args.max_tokens + 32}
    drafting = LLM(args.model, speculative_model=args.drafter, default_drafters=False, **options)
    vocab_size, rng = drafting._engine.input_processor.vocab_size, random.Random(0)

    def prompt(length):
        return rng.choices(range(vocab_size // 2), k=length)

    if args.prompts or args.max_tokens:
        pair = LLM(args.model, num_speculative_tokens=0, **options), drafting
        for llm in pair:
            seconds_of(llm, prompt(8), 2, 0)
    if args.max_tokens:
        plain, own = decoding_seconds([llm._engine for llm in pair], prompt(8), args.max_tokens)
        [stats] = [
            drafting._engine.stats().speculation.drafters[d.name] for d in drafting._engine.drafters
        ]
        print(
            f"Decoding: {plain / own:.3f} times as fast as plain, with {stats.right_first_choices} "
            f"of {stats.first_choices} first guesses right"
        )
    if args.prompts:
        prompts = [prompt(args.prompt_tokens) for _ in range(args.prompts)]
        waits = [[seconds_of(llm, tokens, 1) for llm in pair] for tokens in prompts]
        print(f"First token: {median(own / plain for plain, own in waits):.3f} times plain")
    draft, plain = draft_and_step_seconds(drafting, prompt(8), args.steps)
    print(f"A draft token: {1e3 * draft:.2f} ms, {draft / plain:.1%} of a plain step")


if __name__ == "__main__":
    main()
