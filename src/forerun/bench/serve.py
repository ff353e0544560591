"""Load on any OpenAI server: throughput, and latencies with their percentiles."""

import math
import random
import threading
import time
from itertools import cycle, islice, pairwise

from forerun.bench.client import Json, Remote, Trace
from forerun.bench.report import Report, spread
from forerun.config.fields import options_of
from forerun.errors import ForerunError
from forerun.prompt_files import PromptRecord
from forerun.sampling.params import SamplingParams
from forerun.utils.progress import progress_bar

# Each is one token in common vocabularies, so prompts can be sized without the tokenizer.
_WORDS = (
    "time year people way day man thing life child world school state family group country "
    "problem hand part place case week company system program question work night point home "
    "water room mother area money story fact month book eye job word side kind head house"
)


def random_records(count: int, words: int, seed: int) -> list[PromptRecord]:
    choices = random.Random(seed).choices
    texts = (" ".join(choices(_WORDS.split(), k=words)) for _ in range(count))
    return [PromptRecord("", {"prompt": text}) for text in texts]


def request_bodies(records: list[PromptRecord], count: int, chat: bool, shared: Json) -> list[Json]:
    """The records repeat if there are too few. A record's own sampling options win."""
    bodies = []
    for record in islice(cycle(records), count):
        fields = record.fields
        prompt = fields["turns"][0] if "turns" in fields else fields.get("prompt")
        if chat:
            messages = [{"role": "user", "content": prompt}] if prompt else fields.get("messages")
            key, value = "messages", messages
        else:
            key, value = "prompt", prompt or fields.get("prompt_token_ids")
        if value is None:
            other = "/v1/completions" if chat else "/v1/chat/completions"
            raise ForerunError(f"{record.place}, needs --endpoint {other}.")
        own = {name: fields[name] for name in options_of(SamplingParams) if name in fields}
        bodies.append(shared | own | {key: value})
    return bodies


def send_all(
    remote: Remote, path: str, bodies: list[Json], rate: float, concurrency: int | None, seed: int
) -> list[Trace]:
    """Arrivals are a Poisson process. A request's clock starts when it gets one of the places."""
    traces = [Trace() for _ in bodies]
    places = threading.Semaphore(concurrency or len(bodies))
    gaps, due = random.Random(seed), time.perf_counter()
    with progress_bar("Requests", len(bodies)) as advance:

        def send(index: int) -> None:
            try:
                traces[index] = remote.stream(path, bodies[index])
                advance(1)
            finally:
                places.release()

        # Daemons, so that Ctrl-C does not wait for the server.
        threads = [threading.Thread(target=send, args=[i], daemon=True) for i in range(len(bodies))]
        for thread in threads:
            time.sleep(max(0.0, due - time.perf_counter()))
            places.acquire()
            thread.start()
            due += gaps.expovariate(rate) if rate < math.inf else 0
        for thread in threads:
            thread.join()
    return traces


def summarise(traces: list[Trace], seconds: float, setup: Json) -> Report:
    done = [trace for trace in traces if not trace.error]
    errors = [trace.error for trace in traces if trace.error]
    if not done:
        raise ForerunError(f"Every request failed ({errors[0]}).")
    measures = {
        "time to first token": [trace.arrivals[0] for trace in done],
        "time per token": [
            (trace.arrivals[-1] - trace.arrivals[0]) / (trace.tokens - 1)
            for trace in done
            if trace.tokens > 1
        ],
        "time between chunks": [b - a for trace in done for a, b in pairwise(trace.arrivals)],
        "whole request": [trace.arrivals[-1] for trace in done],
    }
    rows = [spread(name, values) for name, values in measures.items() if values]
    totals = {
        "completed": len(done),
        "failed": len(errors),
        "seconds": seconds,
        "prompt_tokens": sum(trace.usage.get("prompt_tokens") or 0 for trace in done),
        "output_tokens": sum(trace.tokens for trace in done),
    }
    notes = [
        f"{len(done)} of {len(traces)} requests in {seconds:.2f} s: {len(done) / seconds:.2f} "
        f"requests/s, {totals['output_tokens'] / seconds:.1f} output tokens/s.",
        "A chunk may hold several tokens.",
    ]
    if errors:
        notes.append(f"{len(errors)} failed and are left out. The first: {errors[0]}.")
    if not all(trace.usage for trace in done):
        notes.append("The server sent no usage, so each chunk counts as one token.")
    return Report(setup, rows, notes, curves={"totals": totals})
