"""Follows grammars byte by byte, with no model."""

import functools
import random

import numpy as np
from llguidance import LLTokenizer

from forerun import StructuredOutputsParams
from forerun.sampling.constraint import Grammar
from forerun.sampling.syntax.translate import as_lark

BYTES = LLTokenizer("byte")


def start_of(**form):
    start = Grammar(as_lark(StructuredOutputsParams(**form).lark()), BYTES).start
    assert not start.fault, start.fault
    return start


@functools.lru_cache(maxsize=64)
def allowed(place):
    bits = np.unpackbits(place.mask().view(np.uint8), bitorder="little")
    return np.flatnonzero(bits).tolist()


def takes(place, text):
    for byte in text.encode():
        if byte not in allowed(place):
            return False
        place = place.after([byte])
    return BYTES.eos_token in allowed(place)


def language(place, letters, most, text=""):
    """All the texts of up to `most` of these ASCII letters that the grammar takes."""
    tokens = allowed(place)
    found = {text} if BYTES.eos_token in tokens else set()
    for letter in letters if len(text) < most else "":
        if ord(letter) in tokens:
            found |= language(place.after([ord(letter)]), letters, most, text + letter)
    return found


def random_text(place, seed):
    """A random walk to the end, which favours the bytes that bring a JSON value nearer to it."""
    rng, text = random.Random(seed), bytearray()
    while len(text) < 20_000:
        tokens = allowed(place)
        assert tokens, (place.fault, text)
        signs = [token for token in tokens if token in (*b'",]}@.:/', BYTES.eos_token)]
        token = rng.choice(signs if signs and rng.random() < 0.25 + len(text) / 2000 else tokens)
        if token == BYTES.eos_token:
            return text.decode()
        text.append(token)
        place = place.after([token])
    raise AssertionError(f"no end to {text[:200]}")
