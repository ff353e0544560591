"""Mixed traffic on a KV cache that is too small for it. `make soak` sets SOAK_MINUTES."""

import itertools
import os
import random
import time
from contextlib import contextmanager
from statistics import median

import numpy as np
import psutil
import pytest

from forerun.checkpoints.repository import Repository
from forerun.checkpoints.tokenizer import Tokenizer
from forerun.server.protocols.openai.schemas import ChatBody, CompletionBody, EmbeddingBody
from forerun.speculation.drafters.ngram.datastore import write_datastore
from support.architectures import write_model
from support.heads import Eagle3
from support.hybrid import add_noise
from support.servers import serve_process
from support.soak import KEYS, Soak
from support.traffic import CHAT, COMPLETE, EMBED, MAX_MODEL_LEN, OPENINGS, random_call

MINUTES = float(os.environ.get("SOAK_MINUTES", 0))
FIRST_SEED = int(os.environ.get("SOAK_SEED", 0))
# By kind of run. In the last, both the target and its draft model have recurrent layers.
DRAFTERS = {"llama": "model", "heads": "eagle3", "hybrid": "model"}
ACTS_A_ROUND = 200 if MINUTES else 30
# The server's caches take about 20 full rounds to fill, and until then they look like a leak.
LEAST_ROUNDS = 24 if MINUTES else 4
# From the third quarter of a run to the last.
MOST_GROWTH_BYTES = 4 << 20 if MINUTES else 16 << 20


@contextmanager
def servers(model, drafter, folder):
    common = [model, "--max-model-len", MAX_MODEL_LEN, "--task=embed", "--pooling=mean"]
    common += ["--disable-uvicorn-access-log"]
    alone = ["--num-speculative-tokens=0", "--max-num-seqs=1", "--no-enable-prefix-caching"]
    with serve_process(*common, *alone) as plain:
        prompts = [f"{text}{ending}" for text in OPENINGS for ending in ".\n"]
        answers = plain.complete(prompt=prompts, max_tokens=100, return_token_ids=True)["choices"]
        documents = [np.array(answer["token_ids"]) for answer in answers]
        write_datastore(folder, documents, Tokenizer(Repository(model)))
        drafters = ["--speculative-model", drafter, "--datastore", folder]
        if not MINUTES:  # its tables fill too slowly to be told from a leak
            drafters.append("--share-drafts")
        cramped = ["--block-size=8", "--num-gpu-blocks-override=40", "--max-num-batched-tokens=48"]
        serving = ["--min-chunk-interval=0", "--sse-keep-alive-interval=0.05", "--api-key", *KEYS]
        with serve_process(*common, *drafters, *cramped, *serving) as server:
            yield server, plain


@pytest.mark.parametrize("kind", DRAFTERS)
def test_soak(kind, request, tmp_path):
    fixture, named = request.getfixturevalue, DRAFTERS[kind]
    if kind == "llama":
        model, drafter = fixture("tiny"), fixture("near")
    elif kind == "hybrid":
        model, drafter = (write_model(tmp_path / name, "qwen3_5_text") for name in ("a", "b"))
        add_noise(drafter, 0.003)
    else:
        model, drafter = fixture("language").path, fixture("fitted")(Eagle3).save(tmp_path / named)

    with servers(model, drafter, tmp_path / "datastore") as (server, plain):
        soak, process = Soak(server, plain), psutil.Process(server.process.pid)
        first_probe = soak.probe()
        assert sum(figures["accepted_tokens_by_drafter"].get(named, 0) for figures in first_probe)

        seeds, sizes = itertools.count(FIRST_SEED), []
        deadline = time.monotonic() + 60 * MINUTES / len(DRAFTERS)
        while len(sizes) < LEAST_ROUNDS or time.monotonic() < deadline:
            soak.run(itertools.islice(seeds, ACTS_A_ROUND))
            assert soak.probe() == first_probe
            sizes.append(process.memory_info().rss)
            print(f"{kind}: {dict(soak.counts)}, {sizes[-1] / 2**20:.1f} MiB", flush=True)

        drafters = soak.drafters()
        accepted = {drafter["name"]: drafter["num_accepted_draft_tokens"] for drafter in drafters}
        preemptions = server.metric("num_preemptions_total")
        aborts = server.metric("request_success_total", finished_reason="abort")
        print(f"Accepted: {accepted}. {preemptions:.0f} preemptions, {aborts:.0f} aborts.")
        assert preemptions and aborts and server.metric("prefix_cache_hits_total")
        assert soak.counts["answered"] > 3 * soak.counts["refused"] > 0
        assert {"guessed", "stalled", "unread", "overtook", "crowded"} <= set(soak.counts)
        # Which of the planned drafters pay depends on the clock, so a short run may miss some.
        assert all(accepted.values()) if MINUTES else sum(map(bool, accepted.values())) >= 3
        assert "Traceback" not in server.log() and "A pass failed" not in server.log()
        quarter = len(sizes) // 4
        growth = median(sizes[-quarter:]) - median(sizes[-2 * quarter : -quarter])
        assert growth < MOST_GROWTH_BYTES


@pytest.mark.parametrize(
    ("path", "body"), [(COMPLETE, CompletionBody), (CHAT, ChatBody), (EMBED, EmbeddingBody)]
)
def test_the_traffic_uses_every_field(path, body):
    calls = (random_call(random.Random(seed)) for seed in range(2000))
    used = {name for call in calls if call.path == path for name in call.body}
    # A prediction is made from the expected answer, when the call is sent.
    assert set(body.model_fields) - used <= {"model", "prediction"}
