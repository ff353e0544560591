import errno
import os

import numpy as np
import pytest

from forerun.backends.native import weights
from forerun.backends.native.weight_cache import WeightCache
from forerun.errors import OptionError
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
    monkeypatch.setattr(weights, "_fill", lambda *given: packed.append(fill(*given)))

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


def test_float_weights_are_not_cached(tiny, start, cache):
    start(tiny)
    assert not cache.exists()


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
    (entry,) = cache.iterdir()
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


def test_the_entries_unused_for_longest_make_room(cache, monkeypatch):
    monkeypatch.setenv("FORERUN_CACHE_GB", "0.0000025")
    store, memory = WeightCache(), np.ones(1000, np.uint8)
    store.store("a", memory)
    store.store("b", memory)
    for name in ("notes.txt", "killed.0123456789ab.partial"):
        (cache / name).touch()
    for age, path in enumerate(sorted(cache.iterdir())):
        os.utime(path, (age, age))
    assert store.fetch("a", memory)
    store.store("c", memory)
    store.store("too-large", np.ones(3000, np.uint8))
    assert sorted(path.stem for path in cache.iterdir()) == ["a", "c", "notes"]


def test_an_entry_of_many_chunks_comes_back_whole():
    memory = np.random.default_rng(0).integers(0, 256, 20_000_003, np.uint8)
    WeightCache().store("a", memory)
    fetched = np.zeros_like(memory)
    assert WeightCache().fetch("a", fetched)
    assert np.array_equal(fetched, memory)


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
    assert (cache.parent.stat().st_mode & 0o777, modes()) == (0o700, [0o700, 0o600])
    for path in (cache, *cache.iterdir()):
        path.chmod(0o755)
    assert not start(tiny, quantization="int4")[1]
    assert modes() == [0o700, 0o600]
