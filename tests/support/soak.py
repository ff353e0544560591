"""Sends mixed traffic to a server, and holds each answer against a plain server's."""

import json
import random
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import openai

from support.servers import read_reply, wait_until
from support.traffic import COMPLETE, EMBED, OPENINGS, bad_body, random_call

KEYS = ("first", "second")
_CLIENTS = 8
_RARE_EVERY = 12
_AUTHORIZATION = f"Authorization: Bearer {KEYS[1]}"
# These tell how an answer was made, or label it.
_INCIDENTAL = {"drafters", "index", "id", "type", "role"}


class Soak:
    """`plain` runs one sequence at a time, without speculation or a prefix cache. `server` takes
    the `KEYS`."""

    def __init__(self, server, plain):
        self._server = server
        self._clients = [server.client(api_key=key) for key in KEYS]
        self._plain_client = plain.client()
        self._lingering = ExitStack()  # connections that stay open to the end of a run
        server.http.headers["authorization"] = f"Bearer {KEYS[0]}"
        self.counts = Counter()

    def run(self, seeds):
        """Each seed decides one client's act. Returns once the server is idle again."""
        with self._lingering, ThreadPoolExecutor(_CLIENTS) as clients:
            self.counts.update(clients.map(self._act, seeds))
            gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
            wait_until(lambda: not any(map(self._server.metric, gauges)))

    def probe(self):
        """What drafts of a fixed length achieve on prompts that the traffic shares."""
        fields = {"max_tokens": 48, "num_speculative_tokens": 3}
        # A run of requests that it is no good at suspends a drafter, until it is accepted again.
        wait_until(lambda: self._server.complete(prompt="a\n", **fields) and self._all_active())
        replies = [self._server.complete(prompt=f"{text}\n", **fields) for text in OPENINGS]
        return [reply["metrics"]["speculative_decoding"] for reply in replies]

    def drafters(self):
        return self._server.http.get("/v1/capabilities").json()["speculation"]["drafters"]

    def _all_active(self):
        return all(drafter["state"] == "active" for drafter in self.drafters())

    def _act(self, seed):
        rng = random.Random(seed)
        acts = {
            self._ask: 40,
            self._leave_a_stream: 6,
            self._time_out: 4,
            self._send_half: 2,
            self._misspeak: 6,
        }
        rare = [self._guess, self._stall, self._read_nothing, self._overtake, self._crowd_a_grammar]
        # By turns, so that even a short run has each.
        turn, rest = divmod(seed, _RARE_EVERY)
        act = rng.choices([*acts], acts.values())[0] if rest else rare[turn % len(rare)]
        try:
            return act(rng)
        except Exception as error:
            raise AssertionError(f"The act with seed {seed} failed.") from error

    def _ask(self, rng):
        path, body = random_call(rng)
        whole = {name: value for name, value in body.items() if not name.startswith("stream")}
        expected = _answer(self._plain_client, path, whole)
        if "choices" in expected and rng.random() < 0.2:
            first = expected["choices"][0]
            text = first.get("text") or first.get("content") or ""
            body["prediction"] = text[: len(text) // 2] + "red" + text[len(text) // 2 + 2 :]
        found = _answer(rng.choice(self._clients), path, body)
        assert found == expected, f"{path} {json.dumps(body)}\n{found}\n{expected}"
        return "refused" if "refusal" in found else "answered"

    def _leave_a_stream(self, rng):
        path, body = _long_call(rng)
        with (
            suppress(openai.BadRequestError),
            _send(rng.choice(self._clients), path, body, True) as stream,
        ):
            try:
                for _ in zip(range(rng.randrange(6)), stream, strict=False):
                    pass
            except openai.APIError as error:
                assert _is_refusal(error)
        return "left"

    def _time_out(self, rng):
        hasty = rng.choice(self._clients).with_options(timeout=rng.uniform(0.005, 0.1))
        with suppress(openai.APITimeoutError, openai.BadRequestError):
            _send(hasty, *_long_call(rng), False)
        return "left"

    def _send_half(self, rng):
        with self._server.send_raw(f"{_AUTHORIZATION}\r\nContent-Length: 99", b'{"prompt": "re'):
            time.sleep(rng.uniform(0, 0.02))
        return "left"

    def _misspeak(self, rng):
        headers = {"content-type": "application/json"}
        response = self._server.http.post(COMPLETE, content=bad_body(rng), headers=headers)
        assert response.status_code == 400, response.text
        return "refused"

    def _guess(self, rng):
        """One key sends the prompt that the other has just sent."""
        body = {"prompt": rng.choices(range(3, 200), k=40), "max_tokens": 1}
        for client in rng.sample(self._clients, 2):
            usage = _send(client, COMPLETE, body, False)["usage"]
            assert usage["prompt_tokens_details"]["cached_tokens"] == 0
        return "guessed"

    def _stall(self, rng):
        """The body's last byte comes at the end of the run, which may be after its deadline."""
        body = json.dumps({"prompt": "red", "max_tokens": 1}).ljust(rng.randrange(100, 10**5))
        head = f"{_AUTHORIZATION}\r\nContent-Length: {len(body) + 1}"
        connection = self._lingering.enter_context(self._server.send_raw(head, body.encode()))

        def finish():
            connection.sendall(b" ")
            assert read_reply(connection)[0] in (200, 408)

        self._lingering.callback(finish)
        return "stalled"

    def _read_nothing(self, rng):
        """Of a stream that is larger than the sockets' buffers."""
        fields = {"prompt": rng.choices(range(3, 200), k=200), "echo": True, "logprobs": 20}
        connection = self._server.start(_AUTHORIZATION, **fields, n=48, max_tokens=1, stream=True)
        assert self._lingering.enter_context(connection).recv(12) == b"HTTP/1.1 200"
        return "unread"

    def _overtake(self, rng):
        """A small request is answered long before a large one that came first."""
        client = rng.choice(self._clients)
        large = {"prompt": ["red", "fox"], "n": 64, "max_tokens": 200, "ignore_eos": True}
        with _send(client, COMPLETE, large, True) as stream:
            next(stream)
            before = self._server.metric("generation_tokens_total")
            _send(client, COMPLETE, {"prompt": "dog", "max_tokens": 1}, False)
            assert self._server.metric("generation_tokens_total") - before < 2 * 64 * 200 / 4
        return "overtook"

    def _crowd_a_grammar(self, rng):
        """Each choice takes this one grammar into states of its own."""
        body = {"prompt": "a", "guided_regex": ".{0,100}[0-9].{0,100}", "n": 8, "max_tokens": 60}
        body["seed"] = rng.getrandbits(32)
        found = _answer(rng.choice(self._clients), COMPLETE, body)
        assert "choices" in found and found == _answer(self._plain_client, COMPLETE, body), found
        return "crowded"


def _is_refusal(error):
    return isinstance(error.body, dict) and error.body["code"] in (400, "context_length_exceeded")


def _long_call(rng):
    while (call := random_call(rng)).path == EMBED:
        pass
    return call.path, call.body | {"max_tokens": 200}


def _send(client, path, body, stream):
    body = body if path == EMBED else body | {"stream": stream}
    kinds = {"cast_to": object, "stream_cls": openai.Stream[object]}
    return client.post(path.removeprefix("/v1"), body=body, stream=stream, **kinds)


def _answer(client, path, body):
    """All of a reply that must not depend on how it was made or sent."""
    stream = body.get("stream", False)
    try:
        reply = _send(client, path, body, stream)
        chunks = list(reply) if stream else [reply]
    except openai.APIError as error:
        if not _is_refusal(error):
            raise
        return {"refusal": error.body["message"]}
    if path == EMBED:
        return {"data": reply["data"], "usage": reply["usage"]}
    choices = defaultdict(dict)
    for chunk in chunks:
        for choice in chunk["choices"]:
            _join(choices[choice["index"]], choice)
    return {
        "choices": dict(choices),
        "prompt": [chunks[0].get(name) for name in ("prompt_token_ids", "prompt_logprobs")],
        "usage": [chunks[-1]["usage"][name] for name in ("prompt_tokens", "completion_tokens")],
    }


def _join(whole, part):
    """Appends a chunk's texts and lists to those before it."""
    for name, value in part.items():
        if name in _INCIDENTAL or value in (None, "", []):
            continue
        if name in ("message", "delta"):
            _join(whole, value)
        elif name == "tool_calls":
            for place, call in enumerate(value):
                _join(whole.setdefault(("call", call.get("index", place)), {}), call)
        elif isinstance(value, dict):
            _join(whole.setdefault(name, {}), value)
        else:
            whole[name] = whole[name] + value if name in whole else value
