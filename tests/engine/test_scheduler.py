"""The scheduler and the block pool, without a model."""

from forerun.cache.block_pool import BlockPool
from forerun.core.sequence import Sequence
from forerun.engine.scheduler import Scheduler


def scheduler_with(prompts, blocks=16, max_sequences=8):
    scheduler = Scheduler(BlockPool(blocks, 4), max_sequences, caches_prefixes=True)
    return scheduler, [add(scheduler, prompt) for prompt in prompts]


def add(scheduler, prompt, **fields):
    sequence = Sequence(list(prompt), len(prompt), 999, sampler=None, **fields)
    scheduler.add(sequence)
    return sequence


def step(scheduler, budget):
    chunks = scheduler.schedule(budget)
    for chunk in chunks:
        if chunk.reaches_end:
            chunk.sequence.tokens.append(99)
        scheduler.advance(chunk.sequence, chunk.end)
    return [(chunk.start, chunk.end) for chunk in chunks]


def test_prompts_are_chunked_beside_running_answers():
    scheduler, _ = scheduler_with([range(3), range(10, 22)])
    steps = [step(scheduler, 6) for _ in range(4)]
    assert steps == [[(0, 3), (0, 3)], [(3, 4), (3, 8)], [(4, 5), (8, 12)], [(5, 6), (12, 13)]]


def test_only_so_many_sequences_run():
    scheduler, sequences = scheduler_with([[1], [2], [3]], max_sequences=2)
    assert len(step(scheduler, 9)) == 2
    scheduler.remove(sequences[0])
    assert step(scheduler, 9) == [(1, 2), (0, 1)]


def test_the_newest_sequence_is_preempted_and_resumes_from_what_is_still_cached():
    scheduler, (old, new) = scheduler_with([range(8), range(10, 18)], blocks=5)
    step(scheduler, 99)
    assert step(scheduler, 99) == [(8, 9)]
    assert (list(scheduler.waiting), scheduler.preemptions) == ([new], 1)
    scheduler.remove(old)
    assert step(scheduler, 99) == [(8, 9)]
    scheduler.remove(new)
    assert scheduler.pool.available == 5


def test_the_last_prompt_token_is_always_computed():
    scheduler, _ = scheduler_with([range(8)])
    step(scheduler, 99)
    add(scheduler, range(8))
    add(scheduler, [5, 1, 2, 3, 4, 5, 6, 7, 8])  # its second block is the same, its first is not
    assert step(scheduler, 99) == [(8, 9), (4, 8), (0, 9)]


def test_later_choices_wait_to_share_the_first_ones_prompt():
    scheduler, (first,) = scheduler_with([range(10)])
    second = add(scheduler, range(10), leader=first)
    assert [step(scheduler, 99) for _ in range(2)] == [[(0, 10)], [(10, 11), (8, 10)]]
    assert second.block_table[:2] == first.block_table[:2]


def test_drafts_take_only_spare_blocks_and_give_them_back():
    scheduler, (first, second) = scheduler_with([range(3), range(3)], blocks=3)
    scheduler.schedule(99)
    assert scheduler.reserve_draft_rows(first, 20) == 5
    assert scheduler.reserve_draft_rows(second, 20) == 1
    scheduler.advance(first, 3)
    assert (scheduler.pool.available, scheduler.preemptions) == (1, 0)
