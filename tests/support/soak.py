"""Sends mixed traffic to a server, and holds each answer against a plain server's."""

import json
import random
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import openai

from support.servers import wait_until
from support.traffic import COMPLETE, EMBED, OPENINGS, bad_body, random_call

_CLIENTS = 8
# These tell how an answer was made, or label it.
_INCIDENTAL = {"drafters", "index", "id", "type", "role"}


class Soak:
    """`plain` runs one sequence at a time, without speculation or a prefix cache."""

    def __init__(self, server, plain):
        self._server = server
        self._client, self._plain_client = server.client(), plain.client()
        self.counts = Counter()

    def run(self, seeds):
        """Each seed decides one client's act. Returns once the server is idle again."""
        with ThreadPoolExecutor(_CLIENTS) as clients:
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
        acts = [self._ask, self._leave_a_stream, self._time_out, self._send_half, self._misspeak]
        try:
            return rng.choices(acts, [20, 3, 2, 1, 3])[0](rng)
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
        found = _answer(self._client, path, body)
        assert found == expected, f"{path} {json.dumps(body)}\n{found}\n{expected}"
        return "refused" if "refusal" in found else "answered"

    def _leave_a_stream(self, rng):
        path, body = _long_call(rng)
        with suppress(openai.BadRequestError), _send(self._client, path, body, True) as stream:
            try:
                for _ in zip(range(rng.randrange(6)), stream, strict=False):
                    pass
            except openai.APIError as error:
                assert error.body["code"] == 400
        return "left"

    def _time_out(self, rng):
        hasty = self._client.with_options(timeout=rng.uniform(0.005, 0.1))
        with suppress(openai.APITimeoutError, openai.BadRequestError):
            _send(hasty, *_long_call(rng), False)
        return "left"

    def _send_half(self, rng):
        with self._server.send_raw("Content-Length: 99", b'{"prompt": "re'):
            time.sleep(rng.uniform(0, 0.02))
        return "left"

    def _misspeak(self, rng):
        headers = {"content-type": "application/json"}
        response = self._server.http.post(COMPLETE, content=bad_body(rng), headers=headers)
        assert response.status_code == 400, response.text
        return "refused"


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
        if not isinstance(error.body, dict) or error.body["code"] != 400:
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
