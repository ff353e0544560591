"""Random requests for a server, which between them use every field, and bad ones."""

import json
import random
from typing import NamedTuple

from support.models import CYCLE, VOCAB_SIZE

COMPLETE, CHAT, EMBED = "/v1/completions", "/v1/chat/completions", "/v1/embeddings"
MAX_MODEL_LEN = 256
# Prompts share these, so that the prefix cache is in use while its blocks are being evicted.
OPENINGS = [
    CYCLE,
    "the quick brown fox jumps over a lazy dog " * 3,
    "naïve café, 日本語 and 🙂. ",
    "name: Ada, colour: green, age: 36. " * 2,
    "",
]
_WORDS = ["red", "green", "blue", "fox", "dog", "é", "🙂", "\n", "<|start|>", "1", ",", "."]
_SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "green"]}, "is_lazy": {"type": "boolean"}},
    "required": ["colour", "is_lazy"],
    "additionalProperties": False,
}
_TOOLS = [{"type": "function", "function": {"name": "paint", "parameters": _SCHEMA}}]


class Call(NamedTuple):
    path: str
    body: dict


def random_call(rng: random.Random) -> Call:
    """Its answer is determined: it is greedy or seeded. A few combinations are refused."""
    path = rng.choices([COMPLETE, CHAT, EMBED], [10, 9, 1])[0]
    body = {COMPLETE: _completion, CHAT: _chat, EMBED: _embedding}[path](rng)
    shared = {
        "add_special_tokens": rng.random() < 0.5,
        "truncate_prompt_tokens": rng.choice([-1, 7, 60]),
        "cache_prompt": False,
        "cache_salt": rng.choice("ab"),
    }
    return Call(path, _some(rng, shared, 0.1) | body)


def bad_body(rng: random.Random) -> bytes:
    """For /v1/completions, which must answer with a 400."""
    body = {"prompt": _text(rng), "stream": rng.random() < 0.5}
    faults = [
        {"prompt": ""},
        {"prompt": [VOCAB_SIZE]},
        {"prompt": [5] * MAX_MODEL_LEN},
        {"prompt": "\ud800"},
        {"temperature": float("nan")},
        {"top_p": 0},
        {"n": 10**6},
        {"stop": [{}]},
        {"logit_bias": {"-1": 1}},
        {"guided_regex": f"({rng.random()}"},
        {"guided_json": {"type": "nothing"}},
        {"max_token": 1},
        # This one fails inside a step, beside other requests.
        {"allowed_token_ids": [0], "min_tokens": 1, "stream": False},
    ]
    if rng.random() < 0.2:
        whole = json.dumps(body).encode()
        return whole[: rng.randrange(len(whole))]
    return json.dumps(body | rng.choice(faults)).encode()


def _some(rng, fields, chance):
    return {name: value for name, value in fields.items() if rng.random() < chance}


def _text(rng):
    ending = " ".join(rng.choices(_WORDS, k=rng.randint(1, 6)))
    return rng.choice(OPENINGS) + ending + rng.choice(".\n")


def _ids(rng, most):
    return rng.sample(range(VOCAB_SIZE), rng.randint(1, most))


def _prompts(rng):
    kinds = [_text(rng), _ids(rng, 120), [_text(rng), _text(rng)], [_ids(rng, 9), _ids(rng, 40)]]
    return rng.choices(kinds, [6, 2, 1, 1])[0]


def _embedding(rng):
    body = {"input": _prompts(rng), "encoding_format": rng.choice(["float", "base64"])}
    return body | _some(rng, {"dimensions": rng.randint(1, 16)}, 0.3)


def _completion(rng):
    body = _generation(rng) | {"prompt": _prompts(rng)}
    body |= _some(rng, {"logprobs": rng.choice([0, 1, 5])}, 0.4)
    body |= _some(rng, {"suffix": rng.choice(["", "green"])}, 0.03)
    if rng.random() < 0.03:
        body |= {"max_tokens": 0, "min_tokens": 0, "echo": True, "logprobs": 1}
    return body


def _chat(rng):
    roles = ["system", "user", "assistant", "user"][-rng.choice([1, 1, 1, 4]) :]
    messages = [{"role": role, "content": _text(rng)[: 120 // len(roles)]} for role in roles]
    body = _generation(rng) | {"messages": messages}
    extras = {
        "enable_thinking": rng.random() < 0.5,
        "reasoning_effort": "low",
        "verbosity": "low",
        "return_prompt_text": True,
        "chat_template_kwargs": {"mood": "calm"},
        "documents": [{"title": "a", "text": "b"}],
        "include_reasoning": False,
        rng.choice(["continue_final_message", "add_generation_prompt"]): rng.random() < 0.5,
    }
    body |= _some(rng, extras, 0.08)
    if rng.random() < 0.4:
        body |= {"logprobs": True, "top_logprobs": rng.choice([0, 1, 5])}
    if rng.random() < 0.1:
        body |= {
            "tools": _TOOLS,
            "tool_choice": rng.choice(["none", "required", {"function": {"name": "paint"}}]),
            "parallel_tool_calls": rng.random() < 0.5,
            "truncate_prompt_tokens": 100,
            "max_tokens": 90,
        }
    return body


def _generation(rng):
    body = {
        "temperature": rng.choice([0, 0, 0.6, 1.0]),
        "seed": rng.getrandbits(32),
        "max_tokens": rng.choices([1, rng.randint(2, 48), rng.randint(49, 300)], [1, 14, 1])[0],
        "return_token_ids": True,
    }
    options = {
        "n": rng.randint(2, 3),
        "best_of": 3,
        "max_completion_tokens": rng.randint(8, 40),
        "top_k": rng.choice([1, 5, 40]),
        "top_p": rng.choice([0.3, 0.9]),
        "min_p": 0.05,
        "presence_penalty": rng.uniform(-1, 2),
        "frequency_penalty": rng.uniform(-1, 2),
        "repetition_penalty": rng.uniform(0.7, 1.5),
        "logit_bias": {str(token): rng.uniform(-9, 9) for token in [0, 1, *_ids(rng, 5)]},
        "allowed_token_ids": _ids(rng, 60),
        "bad_words": rng.sample(["red", "green blue", "a", "%"], 2),
        "stop": [chr(rng.randint(33, 255)) * rng.randint(1, 2) for _ in range(rng.randint(1, 20))],
        "stop_token_ids": _ids(rng, 12),
        "include_stop_str_in_output": True,
        "min_tokens": rng.randint(1, min(8, body["max_tokens"])),
        "prompt_logprobs": rng.choice([0, 2]),
        "skip_special_tokens": False,
        "spaces_between_special_tokens": False,
        "echo": True,
        "return_tokens_as_token_ids": True,
        "return_drafters": True,
        "request_id": "same for all",
        "thinking_token_budget": rng.randint(0, 8),
    }
    body |= _some(rng, options, 0.1)
    body |= _some(rng, {"num_speculative_tokens": rng.choice([0, 1, 3, 3, 8])}, 0.45)
    if rng.random() < 0.5:
        usage = {"include_usage": True, "continuous_usage_stats": rng.random() < 0.3}
        body |= {"stream": True, "stream_options": usage}
    return body | (_form(rng) if rng.random() < 0.2 else _some(rng, {"ignore_eos": True}, 0.3))


def _form(rng):
    """Most are new each time, so that compiled grammars come and go."""
    number = rng.randrange(10**6)
    regex = rf"(red|green) fox number {number} [a-z ]{{0,20}}\."
    return rng.choice(
        [
            {"response_format": {"type": "json_object"}},
            {"response_format": {"type": "json_schema", "json_schema": {"schema": _SCHEMA}}},
            {"structured_outputs": {"regex": regex}},
            {"guided_json": _SCHEMA, "guided_whitespace_pattern": " ?"},
            {"guided_regex": regex},
            {"guided_choice": [f"the lazy dog {number}", "the quick brown fox"]},
            {"guided_grammar": f'root ::= ("red " | "blue {number} ")+'},
        ]
    )
