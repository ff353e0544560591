"""The division of the cache's budget, for models of real sizes."""

from types import SimpleNamespace

import pytest

from forerun.backends.cache_spec import CacheSpec, KvShape, PagedKv
from forerun.config.engine import EngineConfig
from forerun.core.target import Footprint
from forerun.engine.memory import plan_memory

MB, GB = 1 << 20, 1 << 30


def page_bytes(shape, block_size=16, precision=None):
    return shape.layers * shape.heads * shape.head_dim * block_size * 2 * 2  # K and V, 16 bits


class Sizes:
    """Stands in for a `TargetModel`."""

    def __init__(self, spec, slot_bytes=0, log_row_bytes=0):
        self.cache_spec, self.weight_bytes, self.precision = spec, 0, None
        self.backend = SimpleNamespace(block_bytes=page_bytes)
        self.source = SimpleNamespace(outline=SimpleNamespace(max_length=262_144))
        block_bytes = sum(map(page_bytes, spec.without_windows().pages))
        self.own = Footprint(0, block_bytes, slot_bytes, log_row_bytes)

    def footprint(self, *_):
        return self.own

    def plan(self, drafter=None, **options):
        """The plan, and its bytes."""
        self.config, drafter = EngineConfig("model", **options), drafter or Footprint()
        plan = plan_memory(self, drafter, free_bytes=64 * GB)
        pages = zip(plan.target.pages, self.cache_spec.pages, strict=True)
        total = sum(count * page_bytes(shape) for count, shape in pages)
        total += plan.target.state_slots * self.own.slot_bytes
        total += plan.target.log_rows * self.own.log_row_bytes
        total += plan.drafter_blocks * drafter.block_bytes + plan.drafter_slots * drafter.slot_bytes
        return plan, total


LLAMA_8B = Sizes(CacheSpec.uniform(KvShape(32, 8, 128)))
QWEN_08B = Sizes(CacheSpec.uniform(KvShape(6, 2, 256)), 19 * MB, MB // 2)
QWEN_27B = Sizes(CacheSpec.uniform(KvShape(16, 4, 256)), 150 * MB, 4 * MB)
LFM_1B = Sizes(CacheSpec.uniform(KvShape(6, 8, 64)), 160 << 10, 80 << 10)
GEMMA_31B = Sizes(
    CacheSpec(
        tuple(PagedKv(at, *((16, 256, 1024) if at % 6 < 5 else (4, 512))) for at in range(60))
    )
)


def test_one_pool_gives_the_longest_sequence_everything():
    plan, total = LLAMA_8B.plan()
    assert (plan.target, plan.max_model_len, total) == (((2048,), 0, 0), 32_768, 4 * GB)


@pytest.mark.parametrize("drafter", [None, QWEN_08B.own], ids=["alone", "drafted"])
def test_a_long_context_leaves_room_for_states(drafter):
    plan, total = QWEN_27B.plan(drafter)
    assert 3.8 * GB < total <= 4 * GB
    assert plan.max_model_len > 20_000 and plan.target.state_slots >= 8
    assert plan.drafter_slots >= (8 if drafter else 0)
    assert plan.target.log_rows >= 32 + plan.target.state_slots // 2


def test_a_long_context_leaves_room_for_windows():
    plan, total = GEMMA_31B.plan(kv_cache_memory_bytes=16 * GB)
    assert 15.9 * GB < total <= 16 * GB
    assert plan.max_model_len > 90_000 and plan.target.pages[0] > 8 * 1024 / 16


def test_a_given_length_comes_first():
    plan, total = QWEN_27B.plan(max_model_len=56_000, kv_cache_memory_bytes=4 * GB)
    assert (plan.max_model_len, plan.target.state_slots) == (56_000, 2) and total <= 4 * GB
    # The default budget grows to hold it, and still leaves others their share.
    plan, total = QWEN_27B.plan(max_model_len=262_144)
    assert plan.max_model_len == 262_144 and plan.target.state_slots >= 8 and total < 19 * GB


def test_small_states_have_a_slot_for_each_block_of_typical_sequences():
    plan, total = LFM_1B.plan(max_model_len=4096)
    assert plan.target.state_slots > plan.target.pages[0] - 4096 / 16 and total <= 4 * GB
