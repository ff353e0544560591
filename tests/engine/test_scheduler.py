"""The scheduler and the cache manager, without a model."""

import pytest

from forerun.backends.cache_spec import CacheSize, CacheSpec, KvShape
from forerun.cache.manager import CacheManager
from forerun.core.sequence import Sequence
from forerun.engine.scheduler import Scheduler


class Books:
    """A scheduler with its cache, in blocks of four tokens."""

    def __init__(self, prompts=(), blocks=16, max_sequences=8, caches=True):
        spec = CacheSpec.uniform(KvShape(1, 1, 1))
        self.cache = CacheManager(spec, None, CacheSize((blocks,)), 4, caches)
        self.scheduler = Scheduler(self.cache, max_sequences)
        self.sequences = [self.add(prompt) for prompt in prompts]
        self._fresh = 1000

    def add(self, prompt, room=999, **fields):
        """A number stands for so many tokens that no other prompt has."""
        if isinstance(prompt, int):
            prompt, self._fresh = range(self._fresh, self._fresh + prompt), self._fresh + prompt
        sequence = Sequence(list(prompt), len(prompt), len(prompt) + room, sampler=None, **fields)
        self.scheduler.add(sequence)
        return sequence

    def step(self, budget):
        chunks = self.scheduler.schedule(budget)
        for chunk in chunks:
            sequence = chunk.sequence
            if chunk.reaches_end:
                sequence.tokens.append(99)
            self.cache.commit(sequence, chunk.end)
            if len(sequence.tokens) == sequence.max_length:
                self.scheduler.remove(sequence)
        return [(chunk.start, chunk.end) for chunk in chunks]

    def steps_to_first_token(self, sequence, chunk=64):
        """With the engine's own kind of budget: a row for each decoding sequence, and a chunk."""
        for steps in range(1, 2000):
            self.step(chunk + sum(each.is_decoding for each in self.scheduler.running))
            if sequence.generated:
                return steps
        raise AssertionError("it starves")


def test_prompts_are_chunked_beside_running_answers():
    books = Books([range(3), range(10, 22)])
    steps = [books.step(6) for _ in range(4)]
    assert steps == [[(0, 3), (0, 3)], [(3, 4), (3, 8)], [(4, 5), (8, 12)], [(5, 6), (12, 13)]]


def test_only_so_many_sequences_run():
    books = Books([[1], [2], [3]], max_sequences=2)
    assert len(books.step(9)) == 2
    books.scheduler.remove(books.sequences[0])
    assert books.step(9) == [(1, 2), (0, 1)]


def test_the_newest_sequence_is_preempted_and_resumes_from_what_is_still_cached():
    books = Books([range(8), range(10, 18)], blocks=5)
    scheduler, (old, new) = books.scheduler, books.sequences
    books.step(99)
    assert books.step(99) == [(8, 9)]
    assert (list(scheduler.waiting), scheduler.preemptions) == ([new], 1)
    scheduler.remove(old)
    assert books.step(99) == [(8, 9)]
    scheduler.remove(new)
    assert books.cache.usage == 0


def test_the_last_prompt_token_is_always_computed():
    books = Books([range(8)])
    books.step(99)
    books.add(range(8))
    books.add([5, 1, 2, 3, 4, 5, 6, 7, 8])  # its second block is the same, its first is not
    assert books.step(99) == [(8, 9), (4, 8), (0, 9)]


def test_later_choices_wait_to_share_the_first_ones_prompt():
    books = Books([range(10)])
    [first] = books.sequences
    second = books.add(range(10), leader=first)
    assert [books.step(99) for _ in range(2)] == [[(0, 10)], [(10, 11), (8, 10)]]
    [ours], [theirs] = map(books.cache.target_tables, (second, first))
    assert ours[:2] == theirs[:2]


def test_drafts_take_only_spare_blocks_and_give_them_back():
    books = Books([range(3), range(3)], blocks=3)
    first, second = books.sequences
    books.scheduler.schedule(99)
    assert books.cache.reserve_draft(first, 20) == 5
    assert books.cache.reserve_draft(second, 20) == 1
    books.cache.commit(first, 3)
    assert (books.cache.usage, books.scheduler.preemptions) == (pytest.approx(2 / 3), 0)


def test_namespaces_share_no_prefix():
    books = Books()
    for namespace, expected in [(b"a", 0), (b"b", 0), (b"", 0), (b"a", 8)]:
        sequence = books.add(range(9), room=1, namespace=namespace)
        books.step(99)
        assert sequence.cached_tokens == expected


def _one_call_of_many_choices(books):
    for _ in range(8):
        leader = books.add(20, room=200, caller="crowd")
        for _ in range(127):
            books.add(leader.tokens, room=200, caller="crowd", leader=leader)


def _many_calls(prompt, room, count=600):
    return lambda books: [books.add(prompt, room, caller=index) for index in range(count)]


CROWDS = {
    "one call of many choices": _one_call_of_many_choices,
    "many long answers": _many_calls(20, 900),
    "many short answers": _many_calls(30, 24),
    "long prompts": _many_calls(2000, 1, count=20),
}


@pytest.mark.parametrize("crowd", CROWDS)
@pytest.mark.parametrize(("blocks", "seats"), [(20_000, 256), (20_000, 1), (520, 256)])
@pytest.mark.parametrize("head_start", [0, 3, 40, 150])
def test_a_small_request_waits_for_nothing_that_is_queued(crowd, blocks, seats, head_start):
    books = Books(blocks=blocks, max_sequences=seats)
    CROWDS[crowd](books)
    for _ in range(head_start):
        books.step(64 + sum(each.is_decoding for each in books.scheduler.running))
    assert books.scheduler.waiting
    # A sequence that has little left to do is left to finish it.
    patience = 8 if seats == 1 else 3
    assert books.steps_to_first_token(books.add(12, room=1, caller="small")) <= patience


@pytest.mark.parametrize("crowd", ["one call of many choices", "long prompts"])
def test_a_short_prompt_with_no_limit_on_its_answer_is_small_too(crowd):
    books = Books(blocks=20_000, max_sequences=256)
    CROWDS[crowd](books)
    for _ in range(20):
        books.step(320)
    assert books.steps_to_first_token(books.add(40, room=8000, caller="chat")) <= 3


@pytest.mark.parametrize("caches", [True, False])
def test_a_flood_of_small_requests_starves_nobody(caches):
    books = Books(blocks=2000, max_sequences=1, caches=caches)
    large = books.add(1500, room=100, caller="large")
    for step in range(1200):
        books.add(8, room=2, caller=step)
        books.step(64)
    assert large.generated == 100 and books.scheduler.preemptions > 0


def test_requests_of_one_size_are_served_in_order():
    books = Books(blocks=2000, max_sequences=4)
    sequences = [books.add(200, room=20, caller=index) for index in range(12)]
    order = []
    while books.step(64):
        order += [each for each in sequences if each.generated and each not in order]
    assert order == sequences and books.scheduler.preemptions == 0
