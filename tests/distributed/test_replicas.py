"""`forerun serve --data-parallel-size`, on a Ray of its own and on one that already runs."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.models import CYCLE
from support.processes import assert_only_loopback, leaving_nothing, logged_process
from support.runs import answer, greedy, plain
from support.servers import PATIENCE, START_PATIENCE, read_reply, serve_process, wait_until

KEY = {"authorization": "Bearer sesame"}
# Long enough to be open when something happens to it.
LONG = {"prompt": "a", "max_tokens": 1000, "ignore_eos": True, "n": 64}
TWO = ["--data-parallel-size", 2, "--distributed-timeout-seconds", START_PATIENCE]


@pytest.fixture(scope="module")
def wanted(tiny):
    return answer(plain(tiny), CYCLE, greedy()).text


@pytest.fixture(scope="module")
def server(tiny):
    """The tests use it in turn, and the last one stops it."""
    flags = [*TWO, "--backend", "native", "--api-key", "sesame"]
    flags += ["--speculative-model", tiny, "--num-speculative-tokens", 3]
    flags += ["--max-body-bytes", 10000, "--shutdown-timeout", 0.1]
    flags += ["--allowed-hosts", "llm.example", "--receive-timeout", 6]
    with serve_process(tiny, *flags) as server:
        server.http.headers.update(KEY)
        server.http.timeout = START_PATIENCE
        yield server


def complete(server):
    return server.complete(prompt=CYCLE, max_tokens=32)["choices"][0]["text"]


def of_each(server, name):
    """A replica that is slow to answer is left out of a scrape, so this waits for both."""

    def scrape():
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        samples = [s for family in families for s in family.samples if s.name == f"vllm:{name}"]
        values = {sample.labels["engine"]: sample.value for sample in samples}
        return len(values) == 2 and [values["0"], values["1"]]

    return wait_until(scrape, START_PATIENCE)


def running(server):
    return of_each(server, "num_requests_running")


def generated(server):
    return of_each(server, "generation_tokens_total")


def is_healthy(server):
    return server.http.get("/health").status_code == 200


def events(response):
    return (line.removeprefix("data: ") for line in response.iter_lines() if line)


def test_both_replicas_answer_as_one_engine_does(server, tiny, wanted):
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(complete, [server] * 32)) == {wanted}
    assert all(of_each(server, "spec_decode_num_accepted_tokens_total"))
    assert sum(generated(server)) == 32 * 32

    options = {"model": tiny, "prompt": CYCLE, "temperature": 0, "max_tokens": 32}
    chunks = server.client(api_key="sesame").completions.create(
        **options, stream=True, extra_body={"ignore_eos": True}
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == wanted
    assert_only_loopback(psutil.Process(server.process.pid))


def test_the_guards_and_routes_are_those_of_one_engine(server, tiny):
    with pytest.raises(openai.AuthenticationError):
        server.client().completions.create(model=tiny, prompt="a")
    assert server.http.post("/v1/completions", json={"prompt": "a" * 10000}).status_code == 413
    assert server.http.post("/v1/completions", content=b"{}").status_code == 415
    refusal = server.http.post("/v1/completions", json={"prompt": "a", "top_p": 7})
    assert refusal.status_code == 400 and "top_p" in refusal.json()["error"]["message"]
    assert server.http.get("/v1/models").json()["data"][0]["id"] == tiny
    assert server.http.get("/nothing").status_code == 404
    wait_until(lambda: is_healthy(server))
    assert "sesame" not in server.log()


def test_a_response_goes_on_at_either_replica(server, tiny):
    responses = server.client(api_key="sesame").responses
    options = {"model": tiny, "max_output_tokens": 4, "temperature": 0}
    first = responses.create(input="red", **options)
    history = [{"role": "user", "content": "red"}, *first.output, {"role": "user", "content": "a"}]
    wanted = responses.create(input=history, **options)

    def go_on(_):
        reply = responses.create(input="a", previous_response_id=first.id, **options)
        assert responses.retrieve(reply.id) == reply
        return reply.usage.input_tokens, reply.output_text

    before = generated(server)
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(go_on, range(32))) == {(wanted.usage.input_tokens, wanted.output_text)}
    assert all(now > then for now, then in zip(generated(server), before, strict=True))
    responses.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        go_on(0)


def test_the_limits_are_those_of_one_engine(server):
    scoring = {"prompt": [5] * 500, "echo": True, "logprobs": 20, "max_tokens": 0}
    with server.send_raw("Authorization: Bearer sesame\r\nContent-Length: 9") as stalled:
        assert server.http.get("/health", headers={"host": "other.example"}).status_code == 403
        refusal = server.http.post("/v1/completions", json=scoring | {"n": 128})
        assert refusal.status_code == 400 and "--max-reply-size" in refusal.text
        choices = server.complete(**scoring, n=4)["choices"]  # comes in many pieces
        assert [len(choice["logprobs"]["tokens"]) for choice in choices] == [500] * 4
        assert read_reply(stalled)[0] == 408


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_its_work(server, stream):
    before, body = sum(generated(server)), json.dumps(LONG | {"stream": stream}).encode()
    head = f"Authorization: Bearer sesame\r\nContent-Length: {len(body)}"
    with server.send_raw(head, body):
        wait_until(lambda: any(running(server)))
    wait_until(lambda: not any(running(server)))
    assert sum(generated(server)) - before < LONG["n"] * LONG["max_tokens"]


def test_a_frozen_replica_leaves_the_metrics_of_the_other(server):
    replica = logged_process(server.log(), "Replica 0")
    replica.suspend()
    try:
        scrape = wait_until(lambda: server.http.get("/metrics").text)
    finally:
        replica.resume()
    assert 'engine="1"' in scrape and 'engine="0"' not in scrape


def test_a_killed_replica_under_load(server, wanted):
    with ExitStack() as stack, ThreadPoolExecutor(4) as pool:
        request = server.http.stream("POST", "/v1/completions", json=LONG | {"stream": True})
        lost = events(stack.enter_context(request))
        next(lost)
        number = wait_until(lambda: [i for i, count in enumerate(running(server)) if count])[0]
        replica = logged_process(server.log(), f"Replica {number}")
        replica.kill()
        later = pool.map(complete, [server] * 16)
        *_, failure, done = lost
        assert json.loads(failure)["error"]["code"] == 503 and done == "[DONE]"
        assert set(later) == {wanted}
    wait_until(lambda: is_healthy(server))

    wait_until(lambda: complete(server) == wanted and generated(server)[number])
    assert logged_process(server.log(), f"Replica {number}") != replica
    assert "Traceback" not in server.log()


def test_sigterm_fails_what_does_not_drain_and_leaves_nothing(server):
    with (
        leaving_nothing(psutil.Process(server.process.pid).children(recursive=True)),
        server.http.stream("POST", "/v1/completions", json=LONG | {"stream": True}) as response,
    ):
        stream = events(response)
        next(stream)
        server.process.send_signal(signal.SIGTERM)
        *_, failure, done = stream
        assert "shut down" in json.loads(failure)["error"]["message"] and done == "[DONE]"
        assert server.process.wait(PATIENCE) == 0


def test_replicas_on_a_cluster_outlive_a_rank_but_not_the_command(tiny, wanted, local_ray):
    import ray

    flags = [*TWO, "-tp", 2, "--device", "cpu"]
    with serve_process(tiny, *flags, environment={"RAY_ADDRESS": local_ray}) as server:
        assert {complete(server) for _ in range(4)} == {wanted}
        assert not psutil.Process(server.process.pid).children()

        loaded = "Replica 0: Loaded"
        with leaving_nothing([logged_process(server.log(), "Replica 0: Started")]):
            logged_process(server.log(), "Replica 0: Rank 1").kill()
            wait_until(lambda: server.log().count(loaded) == 2, START_PATIENCE)
        wait_until(lambda: is_healthy(server) and generated(server))
        wait_until(lambda: complete(server) == wanted and generated(server)[0])

        names = [f"Replica {i}: {part}" for i in "01" for part in ("Started", "Rank 1")]
        with leaving_nothing([logged_process(server.log(), name) for name in names]):
            server.process.kill()
    assert ray.nodes()[0]["Alive"]


def test_a_replica_that_cannot_load_ends_the_command(tiny, local_ray):
    import ray

    with pytest.raises(AssertionError, match=r"forerun: Replica \d cannot load.*max_model_len is"):
        flags = [*TWO, "--max-model-len", 5000]
        serve_process(tiny, *flags, environment={"RAY_ADDRESS": local_ray}).__enter__()
    actors = ray.util.list_named_actors(all_namespaces=True)
    assert [actor["name"] for actor in actors] == ["SERVE_CONTROLLER_ACTOR"]
