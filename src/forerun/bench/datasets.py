"""The requests of a throughput or load test: random ones, or a sample of a file."""

import dataclasses
import math
import random
from collections.abc import Iterator
from itertools import cycle, islice
from typing import Any, NamedTuple

from forerun.checkpoints.tokenizer import Tokenizer
from forerun.config.fields import Option
from forerun.errors import ForerunError
from forerun.prompt_files import PromptRecord, prompt_of, read_rows

# vLLM's bounds on a ShareGPT pair, in tokens. The same file should give a comparable load.
_SHORTEST, _LONGEST_PROMPT, _LONGEST_PAIR = 4, 1024, 2048
_TOKEN_POOL = 4096  # ids that are looked at for random prompts
# Each is one token in common vocabularies, so prompts can be sized without the tokenizer.
_WORDS = (
    "time year people way day man thing life child world school state family group country "
    "problem hand part place case week company system program question work night point home "
    "water room mother area money story fact month book eye job word side kind head house"
)


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Which requests to make. Lengths are in tokens."""

    name: str  # random, prefix_repetition, sharegpt, custom or spec_bench
    count: int
    output_len: int | None  # None takes each answer's length from the file
    seed: int = 0
    # Of random requests:
    input_len: int = 0  # after the prefix
    range_ratio: float = 0.0  # lengths vary by this share, either way
    prefix_len: int = 0
    prefixes: int = 1  # how many different ones
    # Of files:
    path: str = ""
    category: str | None = None
    shuffles: bool = True
    repeats: bool = True  # if the file has too few
    applies_chat_template: bool = False

    @property
    def is_random(self) -> bool:
        return self.name in ("random", "prefix_repetition")


class BenchRequest(NamedTuple):
    """One benchmark prompt, and the length of its answer in tokens."""

    text: str
    token_ids: list[int] | None  # where the text would not give exactly the tokens that are meant
    output_len: int

    def record(self, as_text: bool) -> PromptRecord:
        by_ids = self.token_ids and not as_text
        prompt = {"prompt_token_ids": self.token_ids} if by_ids else {"prompt": self.text}
        return PromptRecord("", {**prompt, "max_tokens": self.output_len})


def sample_requests(dataset: Dataset, tokenizer: Tokenizer | None) -> list[BenchRequest]:
    """Draws the dataset's requests. Without a tokenizer, random prompts are made of words."""
    if dataset.is_random:
        return list(_random_requests(dataset, tokenizer))
    if tokenizer is None:
        raise ForerunError(f"The dataset {dataset.name} needs a tokenizer; give --tokenizer.")
    rows = list(read_rows(dataset.path))
    if dataset.shuffles:
        random.Random(dataset.seed).shuffle(rows)
    convert = _from_sharegpt if dataset.name == "sharegpt" else _from_prompt
    found: list[BenchRequest] = []
    for place, fields in rows:
        if len(found) == dataset.count:
            break
        try:
            found += convert(fields, dataset, tokenizer)
        except ForerunError as error:
            raise ForerunError(f"{place}: {error}") from None
    if not found:
        raise ForerunError(f"{dataset.path} holds no prompt that suits the dataset {dataset.name}.")
    return list(islice(cycle(found), dataset.count)) if dataset.repeats else found


def _random_requests(dataset: Dataset, tokenizer: Tokenizer | None) -> Iterator[BenchRequest]:
    rng = random.Random(dataset.seed)
    pool: list[Any] = _word_ids(tokenizer, rng) if tokenizer else _WORDS.split()
    prefixes = [rng.choices(pool, k=dataset.prefix_len) for _ in range(dataset.prefixes)]

    def near(length: int) -> int:
        spread = length * dataset.range_ratio
        return rng.randint(max(1, math.floor(length - spread)), math.ceil(length + spread))

    for prefix in islice(cycle(prefixes), dataset.count):
        items = prefix + rng.choices(pool, k=near(dataset.input_len))
        output_len = near(dataset.output_len or 1)
        if tokenizer is None:
            yield BenchRequest(" ".join(items), None, output_len)
        else:  # the ids' text may be cut into more tokens than they are
            again = tokenizer.encode(tokenizer.decode(items), False)[: len(items)]
            yield BenchRequest(tokenizer.decode(again), items, output_len)


def _word_ids(tokenizer: Tokenizer, rng: random.Random) -> list[int]:
    """Tokens of letters and digits: none is special, or a part of a character."""
    ids = sorted(set(tokenizer.vocabulary.values()) - tokenizer.added_ids)
    ids = rng.sample(ids, min(len(ids), _TOKEN_POOL))
    return [token for token in ids if tokenizer.decode([token]).strip().isalnum()] or ids


def _from_sharegpt(
    fields: dict[str, Any], dataset: Dataset, tokenizer: Tokenizer
) -> list[BenchRequest]:
    """A ShareGPT row's request, or none if its lengths are out of bounds.

    A conversation's first turn is the prompt, and its second sets the answer's length.
    """
    turns = fields.get("conversations")
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise ForerunError("A ShareGPT row needs `conversations`, a list of turns.")
    texts = [turn.get("value") for turn in turns[:2]]
    if len(texts) < 2 or not all(isinstance(text, str) for text in texts):
        return []
    prompt, answer = (len(tokenizer.encode(text)) for text in texts)
    if not dataset.output_len and answer < _SHORTEST:
        return []
    answer = dataset.output_len or answer
    fits = _SHORTEST <= prompt <= _LONGEST_PROMPT and prompt + answer <= _LONGEST_PAIR
    return [BenchRequest(texts[0], None, answer)] if fits else []


def _from_prompt(
    fields: dict[str, Any], dataset: Dataset, tokenizer: Tokenizer
) -> list[BenchRequest]:
    if dataset.category and fields.get("category") != dataset.category:
        return []
    kind, text = prompt_of(fields)
    if kind != "prompt":
        raise ForerunError(f"The dataset {dataset.name} needs `prompt` or `turns` in each row.")
    length = Option("", int, low=1)
    output_len = dataset.output_len or length.checked("output_tokens", fields.get("output_tokens"))
    if not dataset.applies_chat_template or tokenizer.chat_template.source is None:
        return [BenchRequest(text, None, output_len)]
    text = tokenizer.chat_template.render([{"role": "user", "content": text}])
    return [BenchRequest(text, tokenizer.encode(text, False), output_len)]


def random_records(count: int, words: int, seed: int) -> list[PromptRecord]:
    """Random prompts of `words` words each, made without a tokenizer."""
    requests = _random_requests(Dataset("random", count, 1, seed, words), None)
    return [PromptRecord("", {"prompt": request.text}) for request in requests]
