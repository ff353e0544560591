import errno
import os
import shutil
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from forerun.backends.native import huge_pages, machine, weight_cache, weights
from forerun.backends.native.weight_cache import MappedEntry, WeightCache
from forerun.errors import ModelError, OptionError
from support.architectures import write_model
from support.logits import our_logits
from support.quantizers import write_quantized
from support.runs import plain, random_prompt

TOKENS = random_prompt(8)["prompt_token_ids"]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FORERUN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("FORERUN_CACHE_GB", raising=False)
    return tmp_path / "cache" / "weights"


@pytest.fixture
def start(monkeypatch):
    """Loads a model, and gives its logits and whether any matrix had to be packed."""
    packed, fill = [], weights._fill

    def noting_fill(device, matrix, *rest):
        packed.extend([matrix] if matrix.name != "a sample" else [])
        fill(device, matrix, *rest)

    monkeypatch.setattr(weights, "_fill", noting_fill)

    def run(model, **options):
        packed.clear()
        return our_logits(plain(str(model), **options), TOKENS, 8).tobytes(), bool(packed)

    return run


def test_a_second_start_packs_nothing_and_gives_the_same_logits(tiny, tmp_path, start):
    floats = write_model(tmp_path / "floats", "llama")
    gptq, _ = write_quantized(floats, tmp_path, "gptq", reordered=True)
    for model, quantization in [(tiny, "int4"), (tiny, "int8"), (gptq, None)]:
        logits, was_packed = start(model, quantization=quantization)
        assert was_packed
        assert start(model, quantization=quantization) == (logits, False)


def test_new_weights_or_a_new_packing_are_packed_anew(tmp_path, start, monkeypatch):
    old_logits, _ = start(write_model(tmp_path / "model", "llama"), quantization="int4")
    logits, _ = start(write_model(tmp_path / "model", "llama", seed=1), quantization="int4")
    assert logits != old_logits
    monkeypatch.setattr(weights, "PACKING_VERSION", -1)
    assert start(tmp_path / "model", quantization="int4") == (logits, True)


def test_float_weights_are_cached_unless_they_are_few(tiny, start, cache, monkeypatch):
    logits, _ = start(tiny)
    assert not cache.exists()
    monkeypatch.setattr(weights, "_LEAST_CACHED_FLOAT_BYTES", 1000)
    assert [start(tiny), start(tiny)] == [(logits, True), (logits, False)]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:5000] + bytes([data[5000] ^ 1]) + data[5001:],
        lambda data: data[:-1],
        lambda data: data + b"\0",
        lambda data: b"",
    ],
    ids=["one-bit", "short", "long", "empty"],
)
def test_a_damaged_entry_is_replaced(tiny, start, cache, caplog, damage):
    logits, _ = start(tiny, quantization="int4")
    (entry,) = cache.glob("*.packed-*")
    entry.write_bytes(damage(entry.read_bytes()))
    assert start(tiny, quantization="int4") == (logits, True)
    assert "are damaged" in caplog.text
    assert start(tiny, quantization="int4") == (logits, False)


def test_a_full_disk_leaves_nothing_behind(tiny, start, cache, caplog, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", refuse)
    assert start(tiny, quantization="int4") == start(tiny, quantization="int4")
    assert "No space left on device" in caplog.text
    assert not list(cache.iterdir())


def test_a_folder_that_cannot_be_made_costs_only_time(tiny, start, cache, caplog):
    cache.parent.touch()
    assert start(tiny, quantization="int4")[1]
    assert "Could not cache" in caplog.text


def entry(key, size=1000, is_vital=False, pack=None):
    def fill(memory):
        memory[:] = np.arange(size) % 251
        yield from (memory[:77], memory[77:])

    return WeightCache().entry(key, size, pack or fill, is_vital)


def never(memory):
    raise AssertionError("packed again")


def keys_in(cache):
    return sorted({path.stem for path in cache.iterdir()})


def test_the_entries_unused_for_longest_make_room(cache, monkeypatch):
    monkeypatch.setenv("FORERUN_CACHE_GB", "0.0000025")
    entry("a"), entry("b")
    for name in ("notes.txt", "killed.0123456789ab.partial"):
        (cache / name).touch()
    for age, path in enumerate(sorted(cache.glob("*.checked"))):
        os.utime(path, (age, age))
    entry("a", pack=never)
    entry("c")
    assert entry("too-large", 3000) is entry("too-large", 3000, is_vital=True) is None
    assert keys_in(cache) == ["a", "c", "notes"]


def test_an_entry_in_use_is_not_evicted(cache, monkeypatch):
    monkeypatch.setenv("FORERUN_CACHE_GB", "0.0000015")
    held = entry("a")
    entry("b")
    entry("c")
    assert keys_in(cache) == ["a", "c"]
    shutil.rmtree(cache)
    held.check_unchanged()
    assert np.array_equal(held.memory, np.arange(1000) % 251)


def test_the_default_limit_gives_way_to_weights_that_must_be_mapped(monkeypatch):
    monkeypatch.setattr(weight_cache, "_DEFAULT_LIMIT_GB", 1e-6)
    assert entry("a", 3000) is None
    assert entry("a", 3000, is_vital=True).size == 3000


def test_an_entry_is_hashed_once_after_each_boot(monkeypatch):
    hashed, matches = [], MappedEntry.matches_its_checksum
    monkeypatch.setattr(
        MappedEntry, "matches_its_checksum", lambda *given: hashed.append(1) or matches(*given)
    )
    entry("a", 5_000_003), entry("a", 5_000_003, pack=never)
    assert not hashed
    monkeypatch.setattr(machine, "boot_id", lambda: "the next")
    entry("a", 5_000_003, pack=never), entry("a", 5_000_003, pack=never)
    assert hashed == [1]


def test_what_a_power_cut_has_lost_is_not_served(cache, monkeypatch, caplog):
    entry("a")
    (path,) = cache.glob("*.packed-*")
    path.write_bytes(bytes(500) + path.read_bytes()[500:])
    # Blocks that never reached the disk leave no trace in the file's times.
    path.with_suffix(".checked").write_bytes(MappedEntry(path).note)
    monkeypatch.setattr(machine, "boot_id", lambda: "the next")
    assert np.array_equal(entry("a").memory, np.arange(1000) % 251)
    assert "are damaged" in caplog.text


def test_of_two_that_start_together_one_packs():
    packing, packed = threading.Event(), []

    def slow(memory):
        packed.append(1)
        packing.set()
        time.sleep(0.1)
        memory.fill(7)
        yield memory

    first = threading.Thread(target=entry, args=["a", 1000, False, slow])
    first.start()
    packing.wait()
    assert set(entry("a", pack=slow).memory) == {7}
    first.join()
    assert packed == [1]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_weights_are_a_shared_read_only_mapping_from_the_first_start(tiny, cache):
    llm = plain(tiny, quantization="int4")
    (path,) = cache.glob("*.packed-*")
    lines = Path("/proc/self/maps").read_text().splitlines()
    assert llm and "r--s" in [line.split()[1] for line in lines if line.endswith(str(path))]


@pytest.mark.parametrize("size", [0, None])
def test_an_entry_that_is_written_over_in_use_gives_an_error(tiny, cache, size):
    llm = plain(tiny, quantization="int4")
    (path,) = cache.glob("*.packed-*")
    path.write_bytes(bytes(path.stat().st_size)[:size])
    with pytest.raises(ModelError, match="was written over while it was in use"):
        our_logits(llm, TOKENS, 8)


@pytest.mark.parametrize(
    ("huge_share", "spare_share", "is_mapped"), [(1, 1, True), (0, 1, False), (0, 0, True)]
)
def test_weights_are_copied_only_for_huge_pages_and_with_room_to_spare(
    tiny, monkeypatch, huge_share, spare_share, is_mapped
):
    expected = our_logits(plain(tiny, quantization="int4"), TOKENS, 8)
    monkeypatch.setattr(huge_pages, "_LEAST_BYTES", 0)
    monkeypatch.setattr(huge_pages, "_COPIED_AT_ONCE", 1 << 16)
    monkeypatch.setattr(huge_pages, "_has_huge_pages", lambda: True)
    monkeypatch.setattr(huge_pages, "_huge_share", lambda mapped: huge_share)
    monkeypatch.setattr(huge_pages, "_MOST_COPIED_SHARE", spare_share)
    llm = plain(tiny, quantization="int4")
    assert bool(llm._engine.runner.weights.entry) == is_mapped
    np.testing.assert_array_equal(our_logits(llm, TOKENS, 8), expected)


def test_the_limit_can_turn_the_cache_off(tiny, start, cache, monkeypatch):
    monkeypatch.setenv("FORERUN_CACHE_GB", "0")
    start(tiny, quantization="int4")
    assert not cache.exists()
    monkeypatch.setenv("FORERUN_CACHE_GB", "lots")
    with pytest.raises(OptionError, match="FORERUN_CACHE_GB=lots is not a size"):
        start(tiny, quantization="int4")


def test_only_its_owner_can_read_the_cache(tiny, start, cache):
    def modes():
        return [path.stat().st_mode & 0o777 for path in (cache, *cache.iterdir())]

    start(tiny, quantization="int4")
    assert (cache.parent.stat().st_mode & 0o777, modes()) == (0o700, [0o700, 0o600, 0o600])
    for path in (cache, *cache.iterdir()):
        path.chmod(0o755)
    assert not start(tiny, quantization="int4")[1]
    assert modes() == [0o700, 0o600, 0o600]
