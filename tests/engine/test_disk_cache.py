"""The prefix cache on disk. A new engine on the same folder stands for a restart."""

import ctypes
import errno
import mmap
import os
import re
import shutil
import stat
import sys
import threading
from array import array
from pathlib import Path

import numpy as np
import pytest

from forerun import LLM, _native
from forerun.backends import cache_views
from forerun.cache.disk import folder as folder_module
from forerun.cache.disk import writer
from forerun.cache.disk.folder import PrefixFolder
from forerun.engine import disk_cache
from forerun.errors import OptionError
from support.adapters import request_for, write_adapter
from support.architectures import write_model
from support.blocks import RECORDED, toy_prompt, write_toy
from support.drafts import engine_of, watch_logits
from support.heads import Eagle3
from support.models import write_llama
from support.mtp import MtpOracle
from support.runs import assert_all_accepted, essence, greedy, plain, random_prompt
from support.servers import PATIENCE, serve_process, wait_until

PROMPT = random_prompt(100)
PARAMS = greedy(max_tokens=8, logprobs=2)
KERNEL = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
SMALL = {"threads": 1, "kv_cache_memory_bytes": 4 << 20}


@pytest.fixture
def start(tmp_path, tiny):
    def start(model=tiny, **options):
        usual = SMALL | {"prefix_cache_dir": tmp_path / "kv", "num_speculative_tokens": 0}
        return LLM(model, **usual | options)

    return start


@pytest.fixture
def files(tmp_path):
    """The cache's files, from the least recently used on."""
    return lambda: sorted(tmp_path.glob("kv/*/*.prefix"), key=lambda path: path.stat().st_mtime_ns)


@pytest.fixture(scope="module")
def expected(tiny):
    return essence(plain(tiny).generate(PROMPT, PARAMS)[0].outputs[0])


def run(llm, prompt=PROMPT, params=PARAMS):
    [output] = llm.generate(prompt, params, use_tqdm=False)
    engine_of(llm).cache.disk.flush()
    return output


def hit(llm, prompt=PROMPT, expected=None):
    output = run(llm, prompt)
    assert expected is None or essence(output.outputs[0]) == expected
    return output.num_cached_tokens


def ids(prompt, *more):
    return {"prompt_token_ids": [*prompt["prompt_token_ids"], *more]}


def of_many_callers(engine, prompts):
    requests = engine.input_processor.requests(prompts, PARAMS)
    for request in requests:
        request.choices[0].sequence.caller = request
    return requests


def gate(monkeypatch, method):
    """Has a method of the folder wait until the event that this returns is set."""
    opened, original = threading.Event(), getattr(PrefixFolder, method)
    monkeypatch.setattr(PrefixFolder, method, lambda *a: opened.wait(PATIENCE) and original(*a))
    return opened


@pytest.mark.parametrize(
    "kind", ["gpt_oss", "gemma4_text", "deepseek_v3", "qwen4_exp_text", "nemotron_h", "lfm3"]
)
def test_a_hit_after_a_restart_gives_the_same_bits(start, backend, kind, tmp_path):
    model, options = write_model(tmp_path / "model", kind), backend.steady
    cold, from_memory, from_disk = map(
        run, [start(model, **options)] * 2 + [start(model, **options)]
    )
    assert (cold.num_cached_tokens, from_disk.num_cached_tokens) == (0, 96)
    assert from_disk.outputs == from_memory.outputs
    assert backend.essence(from_disk.outputs[0]) == backend.essence(cold.outputs[0])


@pytest.mark.parametrize(
    "options", [{"kv_cache_dtype": "int8"}, {"block_size": 3}, {"quantization": "int4"}]
)
def test_every_layout_of_a_page(start, options):
    cold, warm = run(start(**options)), run(start(**options))
    assert warm.num_cached_tokens >= 96 and warm.outputs == cold.outputs


def test_tensors_are_copied_as_on_a_gpu(start, hybrid, monkeypatch):
    monkeypatch.setattr(cache_views, "_is_on_cpu", lambda view: False)
    llm = start(hybrid, backend="torch", dtype="bfloat16")
    _, from_memory = run(llm), run(llm)
    engine_of(llm).reset()
    assert hit(llm, PROMPT, essence(from_memory.outputs[0])) == 96


def test_large_blocks_with_and_without_direct_transfers(start, monkeypatch):
    prompt, read = random_prompt(600), os.readv
    cold = essence(run(start(block_size=256), prompt).outputs[0])
    assert hit(start(block_size=256), prompt, cold) == 512

    def refusing(file, parts):
        if folder_module.fcntl.fcntl(file, folder_module.fcntl.F_GETFL) & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return read(file, [parts[0][:5000]])

    if hasattr(os, "O_DIRECT"):
        monkeypatch.setattr(os, "readv", refusing)
        assert hit(start(block_size=256), prompt, cold) == 512


def test_a_conversation_goes_on_from_the_end_of_its_answer(start, hybrid, files):
    first = run(start(hybrid), params=greedy(max_tokens=70))
    prompt = ids(PROMPT, *first.outputs[0].token_ids, 5, 6)
    assert (
        hit(start(hybrid), prompt, essence(plain(hybrid).generate(prompt, PARAMS)[0].outputs[0]))
        == 160
    )


def test_prompts_that_part_on_disk_leave_a_snapshot_there(start, tmp_path):
    sizes = {"linear_key_head_dim": 64, "linear_value_head_dim": 64}  # so that snapshots are rare
    model = write_model(tmp_path / "model", "qwen3_5_text", **sizes)
    shared = random_prompt(48)
    prompts = [ids(shared, *random_prompt(60, seed)["prompt_token_ids"]) for seed in (1, 2, 3)]
    assert [hit(start(model), prompt) for prompt in prompts] == [0, 0, 48]


def test_evicted_blocks_come_back_even_before_they_are_written(start, expected, monkeypatch):
    opened = gate(monkeypatch, "touch")
    llm = start(kv_cache_memory_bytes=None, num_gpu_blocks_override=8)
    outputs = [llm.generate(p, PARAMS)[0] for p in (PROMPT, random_prompt(118, 1), PROMPT)]
    opened.set()
    assert outputs[2].num_cached_tokens == 96 and essence(outputs[2].outputs[0]) == expected
    assert hit(llm, random_prompt(118, 1)) == 112
    assert hit(start(), PROMPT, expected) == 96


def test_a_slow_disk_loses_blocks_rather_than_memory(start, expected, monkeypatch, caplog, files):
    opened = gate(monkeypatch, "touch")
    monkeypatch.setattr(writer, "_MOST_COPIED_BYTES", 40_000)
    llm = start(kv_cache_memory_bytes=None, num_gpu_blocks_override=8)
    llm.generate([PROMPT, random_prompt(118, 1)], PARAMS)
    opened.set()
    assert hit(llm, PROMPT, expected) == 0
    assert caplog.text.count("evicted before the disk") == 1


def test_others_go_on_during_a_load_and_twins_share_it(start, monkeypatch):
    run(start())
    opened = gate(monkeypatch, "read")
    engine = engine_of(start())
    requests = of_many_callers(engine, [PROMPT, ids(PROMPT, 7), random_prompt(30, 1)])
    steps = engine.run(requests)
    for _ in range(12):
        next(steps)
    assert [request.finished for request in requests] == [False, False, True]
    opened.set()
    list(steps)
    assert [request.output().num_cached_tokens for request in requests] == [96, 96, 0]
    assert engine.stats().disk.hit_tokens == 96


@pytest.mark.parametrize("end", ["abort", "reset"])
def test_a_load_that_is_given_up_holds_no_blocks(start, expected, monkeypatch, end):
    run(start())
    opened, llm = gate(monkeypatch, "read"), start()
    engine = engine_of(llm)
    [request] = engine.input_processor.requests([PROMPT], PARAMS)
    engine.add(request)
    assert engine.step() == [] and engine.stats().kv_usage > 0
    threading.Timer(0.02, opened.set).start()
    engine.abort(request) if end == "abort" else engine.reset()
    assert engine.stats().kv_usage == 0
    assert hit(llm, PROMPT, expected) == 96


@pytest.mark.parametrize("budget", [{"num_gpu_blocks_override": 14}, {"max_num_seqs": 2}])
def test_many_callers_in_a_small_cache(start, hybrid, near_hybrid, budget):
    prompts = [random_prompt(60 + 9 * at, at % 4) for at in range(12)]
    wanted = [essence(o.outputs[0]) for o in plain(hybrid).generate(prompts, PARAMS)]
    options = {"speculative_model": near_hybrid, "num_speculative_tokens": 2}
    options |= {"kv_cache_memory_bytes": None, "max_model_len": 200} | budget
    for is_restart in (False, True):
        engine = engine_of(start(hybrid, **options))
        requests = of_many_callers(engine, prompts)
        list(engine.run(requests))
        engine.cache.disk.flush()
        assert [essence(request.output().outputs[0]) for request in requests] == wanted
        assert engine.stats().kv_usage == 0
        if is_restart:
            for output in (request.output() for request in requests):
                assert output.num_cached_tokens >= len(output.prompt_token_ids) - 16


def with_mtp(folder, request):
    return MtpOracle(folder, "qwen35").path, {}, PROMPT


def with_sparse_mtp(folder, request):
    return MtpOracle(folder, "qwen4exp").path, {}, PROMPT


def with_eagle(folder, request):
    language = request.getfixturevalue("language")
    return language.path, {"speculative_model": Eagle3(language).save(folder)}, PROMPT


def with_draft_model(folder, request):
    model, drafter = map(request.getfixturevalue, ("hybrid", "near_hybrid"))
    return model, {"speculative_model": drafter}, PROMPT


@pytest.mark.parametrize("pair", [with_mtp, with_sparse_mtp, with_eagle, with_draft_model])
def test_a_hit_keeps_the_drafts(start, tmp_path, request, pair):
    model, options, prompt = pair(tmp_path / "model", request)
    cold, warm = (start(model, num_speculative_tokens=2, **options) for _ in range(2))
    wanted, seen = watch_logits(cold), watch_logits(warm)
    first, second = run(cold, prompt), run(warm, prompt)
    assert second.num_cached_tokens == 96 and second.outputs == first.outputs
    assert wanted and wanted.keys() == seen.keys()
    assert all(np.array_equal(seen[key], wanted[key]) for key in wanted)
    assert hit(start(model), prompt, essence(first.outputs[0])) == 96  # without the drafter


def test_a_hit_keeps_a_block_drafters_drafts(start, tmp_path):
    write_toy(model := str(tmp_path / "model"))
    options = {"speculative_model": str(RECORDED / "dflash"), "num_speculative_tokens": 3}
    cold, warm = (run(start(model, **options), toy_prompt(70), greedy()) for _ in range(2))
    assert warm.num_cached_tokens == 64 and warm.outputs == cold.outputs
    assert warm.outputs[0].spec_decode_metrics.num_accepted_draft_tokens > 0


def test_a_draft_model_reads_its_own_kv_and_no_others(start, tiny, near, monkeypatch):
    def prefilled_by(drafter):
        llm = start(speculative_model=drafter, num_speculative_tokens=3)
        runner, starts = engine_of(llm).drafters[0].runner, []
        forward = runner.forward
        runner.forward = lambda spans: starts.append(spans[0].start) or forward(spans)
        return run(llm), min(starts)

    assert prefilled_by(near)[1] == 0
    for first_index in (0, 96):
        output, started = prefilled_by(tiny)
        assert (output.num_cached_tokens, started) == (96, first_index)
        assert_all_accepted(output.outputs[0])


def test_a_failed_drafters_blocks_are_not_kept(start, tmp_path):
    model = MtpOracle(tmp_path / "model", "qwen35").path
    broken = start(model, num_speculative_tokens=2)
    engine_of(broken).drafters[0].observe = lambda *_: 1 / 0
    run(broken)
    assert [hit(start(model, num_speculative_tokens=2)) for _ in range(2)] == [0, 96]


@pytest.mark.parametrize(
    "other",
    [
        {"quantization": "int8"},
        {"dtype": "bfloat16"},
        {"kv_cache_dtype": "int8"},
        {"block_size": 8},
        {"backend": "torch"},
        {"rope_scaling": {"rope_type": "linear", "factor": 2.0}},
        {"hf_overrides": {"rms_norm_eps": 0.01}},
    ],
)
def test_other_options_miss(start, other):
    assert [hit(start()), hit(start(**other)), hit(start(threads=2))] == [0, 0, 96]


def test_other_weights_code_and_instructions_miss(start, tmp_path, monkeypatch):
    model = write_llama(tmp_path / "model")
    (code := tmp_path / "code").mkdir()
    monkeypatch.setattr(disk_cache, "_PACKAGE", code)
    monkeypatch.setattr(_native, "__file__", str(code / "native.so"))
    changes = [
        lambda: (code / "native.so").write_bytes(b"1"),
        lambda: (code / "native.so").write_bytes(b"2"),
        lambda: (code / "ops.py").write_text("1"),
        lambda: write_llama(tmp_path / "model", seed=1),
    ]
    if len(_native.supported_isas()) > 1:
        changes.append(lambda: monkeypatch.setenv("FORERUN_ISA", _native.supported_isas()[1]))
    for change in changes:
        change()
        assert [hit(start(model)), hit(start(model))] == [0, 96]


def test_salts_stay_apart(start):
    salts = ["a", "b", None, "a"]
    assert [hit(start(), PROMPT | {"cache_salt": salt}) for salt in salts] == [0, 0, 0, 96]


def test_adapters_go_by_their_contents(start, tiny_oracle, tmp_path):
    outputs = []
    for seed in (0, 1, None, 0):  # under one name, id and path
        if seed is not None:
            write_adapter(tmp_path / "adapter", tiny_oracle, seed)
        llm = start(enable_lora=True)
        wanted = None if seed is None else request_for(tmp_path / "adapter")
        outputs += llm.generate(PROMPT, PARAMS, lora_request=wanted)
        engine_of(llm).cache.disk.flush()
    assert [output.num_cached_tokens for output in outputs] == [0, 0, 0, 96]
    assert outputs[3].outputs == outputs[0].outputs


def test_files_are_private_and_hold_no_ids(start, tmp_path, files):
    run(start(write_model(tmp_path / "model", "qwen4_exp_text")))  # its states hold the last ids
    for path in (tmp_path / "kv", *(tmp_path / "kv").rglob("*")):
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)
    stored = b"".join(path.read_bytes() for path in files())
    for token in PROMPT["prompt_token_ids"][94:96]:
        for spelled in (token, token + 1):
            assert array("f", [spelled]).tobytes() not in stored


DAMAGES = {
    "a flipped bit": lambda data, other: data[:900] + bytes([data[900] ^ 1]) + data[901:],
    "truncated": lambda data, other: data[:-4096],
    "empty": lambda data, other: b"",
    "longer": lambda data, other: data + b"\0",
    "another version": lambda data, other: data[:14] + b"\2" + data[15:],
    "another block": lambda data, other: other,
}


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_a_damaged_file_is_a_miss_and_is_replaced(start, files, expected, damage, caplog):
    run(start())
    *_, third, second, _ = files()
    third.write_bytes(damage(third.read_bytes(), second.read_bytes()))
    assert [hit(start(), PROMPT, expected) for _ in range(2)] == [32, 96]
    assert caplog.text.count("Damaged files") == 1


def test_a_hybrid_survives_the_loss_of_any_file(start, hybrid, files):
    prompt, llm = random_prompt(50), start(hybrid)
    wanted, hits = essence(run(llm, prompt).outputs[0]), set()
    for path in files():
        engine_of(llm).reset()
        path.write_bytes(bytes(path.stat().st_size))
        hits.add(hit(llm, prompt, wanted))
    assert len(hits) > 2


def test_the_limit_takes_the_oldest_tail_first(start, files, tmp_path):
    run(start())
    size, mine = files()[0].stat().st_size, files()[0].with_name("notes.prefix")
    mine.write_bytes(bytes(20 * size))
    os.utime(mine, (0, 0))
    limit = {"prefix_cache_dir_bytes": 15 * size}
    second, third = random_prompt(100, 1), random_prompt(100, 2)
    # Two processes share the limit.
    one, other = start(**limit), start(**limit)
    assert [hit(one, second), hit(other, PROMPT), hit(one, third)] == [0, 96, 0]
    assert mine.exists() and 13 <= len(files()) - 1 <= 15
    assert [hit(start(), prompt) for prompt in (third, PROMPT)] == [96, 96]
    assert 0 < hit(start(), second) < 96


def test_a_prompt_beyond_the_limit_keeps_its_head(start, files):
    run(start())
    limit = {"prefix_cache_dir_bytes": 4 * files()[0].stat().st_size}
    engine_of(start(**limit)).cache.disk.flush()
    assert len(files()) == 4
    other = random_prompt(100, 1)
    assert [hit(start(**limit), prompt) for prompt in (PROMPT, other, other)] == [64, 0, 64]


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_takes_nothing_is_one_warning(start, monkeypatch, caplog, files, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    run(start(), random_prompt(50))
    monkeypatch.setattr(os, "writev", refuse)
    assert [hit(start()), len(files())] == [48, 3]
    assert caplog.text.count(os.strerror(code)) == 1
    assert len(list(files()[0].parent.iterdir())) == 4  # with the ledger


def test_a_nearly_full_disk_is_not_filled(start, monkeypatch, caplog, files, expected):
    usage = shutil.disk_usage("/")._replace(total=10**12, free=10**8)
    llm = start()
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert hit(llm, PROMPT, expected) == 0 and not files()
    assert caplog.text.count("nearly full") == 1


def test_a_folder_that_cannot_be_made_is_a_warning(start, tmp_path, caplog):
    (tmp_path / "file").touch()
    assert start(prefix_cache_dir=tmp_path / "file" / "kv").generate(PROMPT, PARAMS)
    assert "Prefixes are not kept" in caplog.text


def test_the_folder_may_be_deleted_at_any_time(start, tmp_path):
    run(llm := start())
    shutil.rmtree(tmp_path / "kv")
    assert [hit(llm), hit(start())] == [96, 96]


def test_a_reset_clears_this_model_alone(start, near):
    run(start(near))
    llm = start()
    llm.generate(PROMPT, PARAMS)
    assert llm.reset_prefix_cache()
    assert [hit(llm), hit(start(near))] == [0, 96]


def test_prompt_logprobs_are_computed_and_leave_their_blocks(start):
    cold, again = (run(start(), params=greedy(prompt_logprobs=1)) for _ in range(2))
    assert again.num_cached_tokens == 0 and again.prompt_logprobs == cold.prompt_logprobs
    assert hit(start()) == 96


@pytest.mark.parametrize(
    "options, named",
    [
        ({"tensor_parallel_size": 2}, "tensor_parallel_size"),
        ({"enable_prefix_caching": False}, "enable_prefix_caching"),
        ({"prefix_cache_dir": __file__}, "is a file"),
    ],
)
def test_refusals(start, options, named):
    with pytest.raises(OptionError, match=named):
        start(**options)


@pytest.mark.skipif(sys.platform != "linux" or KERNEL < (5, 14), reason="needs Linux 5.14")
def test_memory_for_what_is_on_disk_is_paged_in_before_a_request(start):
    options = {"block_size": 256, "kv_cache_memory_bytes": 64 << 20}
    resident = []
    for _ in range(2):
        engine = engine_of(llm := start(**options))
        engine.cache.disk.flush()
        last_layer, flag = engine.runner.cache.page(0, 1)[-1], ctypes.c_ubyte()
        address = ctypes.c_void_p(last_layer.ctypes.data // mmap.PAGESIZE * mmap.PAGESIZE)
        assert not ctypes.CDLL(None).mincore(address, ctypes.c_size_t(1), ctypes.byref(flag))
        resident.append(flag.value & 1)
        run(llm, random_prompt(600))
    assert resident == [0, 1]


def test_a_forked_process_reads_and_writes(start):
    run(llm := start())
    engine_of(llm).reset()
    other = random_prompt(100, 1)
    if not (child := os.fork()):
        try:
            os._exit(hit(llm) + hit(llm, other))
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 96
    assert hit(llm, other) == 96


def test_a_killed_server_keeps_each_keys_prefixes(tiny, tmp_path, files):
    flags = tiny, "--prefix-cache-dir", Path(tmp_path, "kv"), "--api-key", "one", "two"

    def ask(server, key):
        reply = server.client(api_key=key).completions.create(
            model=tiny, prompt=PROMPT["prompt_token_ids"], max_tokens=4, temperature=0, logprobs=1
        )
        return reply.usage.prompt_tokens_details.cached_tokens, reply.choices

    with serve_process(*flags) as server:
        _, choices = ask(server, "one")
        wait_until(lambda: len(files()) == 6)
    with serve_process(*flags) as server:
        assert [ask(server, "two"), ask(server, "one")] == [(0, choices), (96, choices)]
        server.http.headers["Authorization"] = "Bearer one"
        assert server.metric("external_prefix_cache_hits_total") == 96
        assert server.metric("external_prefix_cache_queries_total") == 200
        assert "Read 96 of a prompt's 100 tokens from disk" in server.log()
