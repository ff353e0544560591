"""Times the extraction of ten-field records, and what following a grammar adds to a plain step.

    structured.py extraction MODEL [--rounds N]
    structured.py overhead MODEL [--rounds N]

The paragraphs describe nothing real, and were written by a model for this script.
"""

import argparse
import statistics
import time

from forerun import LLM, SamplingParams
from forerun.sampling.sampler import Sampler

TASKS = [
    (
        "Order 58213 was placed on 2024-03-18 by Helena Marsh of Brightwater Dental in Leeds. She "
        "bought 12 ergonomic office chairs for a total of 2940 pounds and paid by bank transfer. "
        "The goods left our warehouse with Northern Freight, and any questions should go to "
        "h.marsh@example.com.",
        "order_number:integer order_date customer_name company city product quantity:integer "
        "total_price:integer payment_method email",
    ),
    (
        "Tomas Okafor, 41, has worked as a structural engineer at Halden Bridgeworks since 2015. "
        "Born in Nigeria, he studied at the University of Manchester and now lives in Rotterdam "
        "with his 3 children. In his free time he enjoys sea kayaking. He can be reached on "
        "555-0142.",
        "full_name age:integer occupation employer start_year:integer birth_country university "
        "city hobby phone",
    ),
    (
        "The Salt Road is a historical novel by Ingrid Vasquez, published by Lantern House in "
        "2019. Its 384 pages follow the merchant Yusuf Demir through medieval Anatolia. First "
        "written in Spanish, it was translated by Peter Lindqvist and went on to win the "
        "Meridian Prize.",
        "title author genre publisher year:integer pages:integer main_character "
        "original_language translator award",
    ),
]


def request(paragraph: str, fields: str) -> tuple[list[dict[str, str]], dict[str, object]]:
    kinds = dict([*field.split(":"), "string"][:2] for field in fields.split())
    schema = {
        "type": "object",
        "properties": {name: {"type": kind} for name, kind in kinds.items()},
        "required": list(kinds),
        "additionalProperties": False,
    }
    return [{"role": "user", "content": f"Extract the record as JSON.\n\n{paragraph}"}], schema


def run(llm: LLM, messages, **options):
    """The answer, and its seconds after the first token and in all. No cache helps it."""
    llm.reset_prefix_cache()
    params = SamplingParams(**{"temperature": 0, "max_tokens": 256, **options})
    started = time.time()
    [output] = llm.chat(messages, params, use_tqdm=False)
    moments = output.metrics
    ended = moments.last_token_time
    return output.outputs[0], ended - moments.first_token_time, ended - started


def extraction(llm: LLM, rounds: int) -> None:
    decoding, whole = {0: 0.0, None: 0.0}, {0: 0.0, None: 0.0}
    tokens = steps = rows = same = 0
    for messages, schema in [request(*task) for task in TASKS] * rounds:
        answers = {}
        for length in (0, None):
            answers[length], seconds, in_all = run(
                llm, messages, structured_outputs={"json": schema}, num_speculative_tokens=length
            )
            decoding[length] += seconds
            whole[length] += in_all
        answer = answers[None]
        print(answer.text)
        same += answer.token_ids == answers[0].token_ids
        tokens += len(answer.token_ids) - 1
        steps += answer.token_drafters[1:].count(None)
        rows += answer.spec_decode_metrics.num_draft_tokens
    print(
        f"{tokens / decoding[0]:.1f} tokens/s plain, "
        f"{tokens / decoding[None]:.1f} with speculation: "
        f"{decoding[0] / decoding[None]:.2f}x, or {whole[0] / whole[None]:.2f}x with the prompt\n"
        f"{tokens / steps:.2f} tokens and {1 + rows / steps:.2f} rows a step; "
        f"{same} of {rounds * len(TASKS)} answers the same"
    )


def overhead(llm: LLM, rounds: int) -> None:
    """Times each constrained answer, and then a free one of the same length.

    The machine's drift can exceed their difference, so the grammar's own work is timed too: moving
    it on by a token and computing the mask, both of which happen in `Sampler.metadata`.
    """
    grammar_seconds, ratios, steps, seconds = [], [], 0, 0.0
    metadata = Sampler.metadata

    def timed_metadata(sampler, path=()):
        started = time.perf_counter()
        result = metadata(sampler, path)
        if sampler.constraint:
            grammar_seconds.append(time.perf_counter() - started)
        return result

    Sampler.metadata = timed_metadata
    for messages, schema in [request(*task) for task in TASKS] * rounds:
        off = {"num_speculative_tokens": 0}
        answer, bound, _ = run(llm, messages, structured_outputs={"json": schema}, **off)
        _, free, _ = run(llm, messages, max_tokens=len(answer.token_ids), ignore_eos=True, **off)
        ratios.append(bound / free - 1)
        steps += len(answer.token_ids) - 1
        seconds += free
    own, step = statistics.mean(grammar_seconds), seconds / steps
    print(
        f"A grammar's own work is {own * 1e3:.2f} ms of a {step * 1e3:.1f} ms plain step: "
        f"{own / step:.1%}\nEnd to end it adds {statistics.median(ratios):.1%} "
        f"(the median of {len(ratios)} pairs, from {min(ratios):.1%} to {max(ratios):.1%})"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", choices=["extraction", "overhead"])
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()
    llm = LLM(args.model, disable_log_stats=True)
    run(llm, [{"role": "user", "content": "Hello!"}], structured_outputs={"choice": ["Hello!"]})
    {"extraction": extraction, "overhead": overhead}[args.question](llm, args.rounds)


if __name__ == "__main__":
    main()
