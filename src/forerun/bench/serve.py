"""Sends load to any OpenAI server."""

import math
import random
import threading
import time
from itertools import cycle, islice

from forerun.bench.client import Json, Remote, Trace
from forerun.bench.datasets import random_records
from forerun.config.fields import options_of
from forerun.errors import ForerunError
from forerun.prompt_files import PromptRecord
from forerun.sampling.params import SamplingParams
from forerun.utils.progress import progress_bar


def request_bodies(records: list[PromptRecord], count: int, chat: bool, shared: Json) -> list[Json]:
    """Makes `count` request bodies from the records.

    The records repeat if there are too few. A record's own sampling options win.
    """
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
    remote: Remote,
    path: str,
    bodies: list[Json],
    rate: float,
    concurrency: int | None,
    seed: int,
    burstiness: float = 1.0,
    shows_progress: bool = True,
) -> list[Trace]:
    """Sends the requests at `rate` a second, and returns their traces. A request's clock starts
    when it gets one of the `concurrency` places.

    The gaps between arrivals are gamma-distributed with the shape `burstiness`: 1 is a Poisson
    process, and infinity an even pace.
    """
    traces = [Trace() for _ in bodies]
    places = threading.Semaphore(concurrency or len(bodies))
    gaps, due = random.Random(seed), time.perf_counter()
    with progress_bar("Requests", len(bodies), shows_progress) as advance:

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
            gap = gaps.gammavariate(burstiness, 1 / burstiness) if burstiness < math.inf else 1
            due += gap / rate
        for thread in threads:
            thread.join()
    return traces


def warm_up(remote: Remote, path: str, body: Json, count: int, concurrency: int | None) -> None:
    """Sends requests like `body` with other prompts, so that none of the real ones is cached."""
    if count:
        shared = {key: value for key, value in body.items() if key not in ("prompt", "messages")}
        records = random_records(count, words=8, seed=random.getrandbits(64))
        bodies = request_bodies(records, count, "messages" in body, shared)
        send_all(remote, path, bodies, math.inf, concurrency, seed=0, shows_progress=False)
