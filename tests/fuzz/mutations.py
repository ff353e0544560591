"""Changes that random bytes would seldom make: to one value of JSON, or by a piece of syntax."""

import copy
import json
import random
import re

_NUMBERS = (0, 1, -1, 2, 3, 16, 33, 255, 2**16, 2**24, 2**31, 2**64, 0.5, -0.5, 1e-300, 1e37)
_OTHERS = (None, True, False, float("nan"), "", "x", "\ud800", "\0", "9" * 5000, "re:(", "../x")
_ODD_VALUES = (*_NUMBERS, *_OTHERS, [], {}, [[]], [None], ["x"], [0], {"x": {}})

_SYNTAX = (
    *("<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"),
    *("<think>", "</think>", "\\ud800", "1e999", "\ufeff", "\r", "\n", "\\", "[" * 2000, "(" * 200),
    *("!!bool ", "!!timestamp ", "!!set ", "!!binary ", "!!float ", "&k ", "*k", "<<: ", "? ", "~"),
    *(
        "{% break %}",
        "{% for m in messages %}",
        "{% endfor %}",
        "{{ 1 // 0 }}",
        "{% include 'x' %}",
    ),
)


def with_syntax(data: bytes, rng: random.Random) -> bytes:
    place = rng.choice([0, *(match.end() for match in re.finditer(rb"\W", data))])
    return data[:place] + rng.choice(_SYNTAX).encode() + data[place + rng.choice((0, 0, 1)) :]


def mutated(document, rng: random.Random, keys: list[str]) -> bytes:
    """`keys` may be added to any object."""
    root = [document]
    for _ in range(rng.choice((1, 1, 1, 2))):
        holder, key = _somewhere(root, rng)
        value, odd = holder[key], copy.deepcopy(rng.choice(_ODD_VALUES))
        action = rng.random()
        if action < 0.08 and holder is not root:
            del holder[key]
        elif action < 0.25 and isinstance(holder, dict):
            holder[rng.choice(keys)] = odd
        elif action < 0.32:
            other, other_key = _somewhere(root, rng)
            holder[key] = copy.deepcopy(other[other_key])
        elif action < 0.7 and isinstance(value, int | float):
            holder[key] = rng.choice((value + 1, value - 1, value * 2, *_NUMBERS))
        elif action < 0.7 and isinstance(value, str):
            holder[key] = rng.choice(keys)
        else:
            holder[key] = odd
    return json.dumps(root[0]).encode()


def _somewhere(root, rng):
    holder, key = root, 0
    while isinstance(value := holder[key], dict | list) and value:
        if holder is not root and rng.random() < 0.08:
            break
        holder, key = (
            value,
            rng.choice(list(value) if isinstance(value, dict) else range(len(value))),
        )
    return holder, key
