"""Checks and times real models' shapes on the GPU, with random weights so that it needs no network.

The drafter is the model's first few layers. The later layers' outputs are scaled down so that it
often agrees: its acceptance rate is thus made up, and every cost is real. Each shape and format has
a process of its own. As many as fit load together, and are then measured in turn.

It fails if a start-up check does, or if any answer's bits change. A missed speed is only marked.
"""

import argparse
import json
import logging
import math
import multiprocessing
import random
import signal
import sys
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import tokenizers
import torch
from safetensors.torch import save_file

from forerun import SamplingParams
from forerun.bench.latency import bench_latency
from forerun.bench.rows import bench_rows
from forerun.bench.speculation import bench_speculation
from forerun.checkpoints.weight_reader import ShapeReader
from forerun.config.engine import EngineConfig
from forerun.engine.loader import load_engine
from forerun.models.architectures import architecture_of
from forerun.models.model import ModelConfig
from forerun.prompt_files import PromptRecord
from forerun.utils.log import logger

BOTH = {"dtype": "bfloat16", "max_position_embeddings": 4096, "tie_word_embeddings": False}
BOTH |= {"hidden_size": 4096, "num_hidden_layers": 32}
SHAPES = {
    "llama-8b": BOTH
    | {"model_type": "llama", "vocab_size": 128256, "intermediate_size": 14336}
    | {"num_attention_heads": 32, "num_key_value_heads": 8},
    "qwen3.5-9b": BOTH
    | {"model_type": "qwen3_5_text", "vocab_size": 248320, "intermediate_size": 12288}
    | {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256}
    | {"linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_conv_kernel_dim": 4}
    | {"linear_num_value_heads": 32, "linear_value_head_dim": 128},
}
# What --rehearse makes of each size that a shape has.
TINY = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 5, "vocab_size": 300}
TINY |= {"head_dim": 32, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2}
DRAFTER_LAYERS = 4  # Qwen3.5's fourth is its first with attention
LATE_SCALE = 0.03
# The share of the bandwidth that plain decoding should reach on an H100.
FORMATS = {"bfloat16": 0.80, "int8": None, "int4": 0.65}
MOST_FOR_16_ROWS = 1.1
KV_BYTES = 5 << 30
# All that a process holds on the GPU, for either shape: weights, drafter, KV and working memory.
PROCESS_BYTES = {"bfloat16": 30 << 30, "int8": 22 << 30, "int4": 18 << 30}
CHECKS = ("with drafts", "in a batch", "from the cache")


class Job(NamedTuple):
    shape: str
    format: str
    model: str
    drafter: str
    is_thorough: bool
    is_rehearsal: bool

    @property
    def lengths(self):
        """The tokens of a prompt, and of an answer."""
        return (40, 8) if self.is_rehearsal else (512, 64)


class Result(NamedTuple):
    faults: list
    step_ms: float = math.nan
    share: float = math.nan
    sixteen_rows: float = math.nan
    identical: dict | None = None


class TensorLister(ShapeReader):
    """Notes the shape of each tensor that a model asks for."""

    def __init__(self):
        super().__init__("random", "bfloat16")
        self.shapes = {}

    def tensor(self, name, *shape, **options):
        self.shapes[name] = shape
        return super().tensor(name, *shape, **options)


def random_tensor(name, shape, device):
    if len(shape) == 1:
        return torch.ones(shape, dtype=torch.bfloat16)
    deviation, parts = 1.0 if "embed" in name else 0.02, name.split(".")
    if parts[-2] in ("o_proj", "out_proj", "down_proj") and int(parts[2]) >= DRAFTER_LAYERS:
        deviation *= LATE_SCALE
    generator = torch.Generator(device).manual_seed(random.Random(name).getrandbits(32))
    values = torch.randn(shape, generator=generator, device=device, dtype=torch.bfloat16)
    return values.mul_(deviation).cpu()


def write(folder, config, device, source=None):
    """Writes a model. With a `source`, it links to that one's files instead."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    words = {f"w{index}": index for index in range(config["vocab_size"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    lister, model_config = TensorLister(), ModelConfig("random", config)
    architecture_of(model_config)(model_config, lister)
    files = {name: f"{name}.safetensors" for name in lister.shapes}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))

    def write_tensor(name):
        if source:
            (folder / files[name]).hardlink_to(Path(source, files[name]))
        else:
            save_file(
                {name: random_tensor(name, lister.shapes[name], device)}, folder / files[name]
            )

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(write_tensor, files))
    return str(folder)


def load(job):
    """The job's engine, and the start-up checks that failed."""
    failures, listener = [], logging.Handler(logging.WARNING)
    listener.emit = lambda record: failures.append(record.getMessage())
    listener.addFilter(lambda record: "their check" in record.getMessage())
    config = EngineConfig(
        job.model,
        speculative_model=job.drafter,
        quantization=None if job.format == "bfloat16" else job.format,
        kv_cache_memory_bytes=KV_BYTES // (64 if job.is_rehearsal else 1),
        max_num_seqs=32,
        default_drafters=False,  # random models fall into loops, which lookup would exploit
        disable_log_stats=True,
    )
    logger.addHandler(listener)
    try:
        engine = load_engine(config)
    finally:
        logger.removeHandler(listener)
    if not job.is_rehearsal and "CUDA graphs" not in engine.target.backend.description:
        failures.append(f"It runs as {engine.target.backend.description}.")
    return engine, failures


def measure(job, engine, failures):
    print(f"\n{job.shape} in {job.format}", flush=True)
    identical = identical_bits(job, engine)
    faults = [*failures, *(f"Bits changed {how}." for how, same in identical.items() if not same)]
    counts = (2, 16) if job.is_rehearsal else (2, 4, 8, 16, 32, 64, 128, 512)
    rows = bench_rows(engine, counts, job.lengths[0], iterations=1 if job.is_rehearsal else 9)
    rows.print()
    bandwidth, pass_ms = rows.curves["bandwidth"], rows.curves["pass_ms"]
    step_ms, share = time_plain_decoding(job, engine, bandwidth, 1)
    if job.is_thorough:
        time_plain_decoding(job, engine, bandwidth, 1, temperature=0.8, top_p=0.95)
        time_plain_decoding(job, engine, bandwidth, 32)
        time_speculation(job, engine)
    return Result(faults, step_ms, share, pass_ms[16] / pass_ms[1], identical)


def identical_bits(job, engine):
    """For each of CHECKS, whether ids and logprobs equal those of plain decoding, alone and from
    an empty cache. A check that did not use what it names has failed."""
    context, answer = job.lengths
    prompts = [random_prompt(engine, context + 7 * seed, seed) for seed in range(4)]

    def run(seeds, drafts=0):
        options = {"max_tokens": answer // 2, "ignore_eos": True, "logprobs": 3}
        requests = [
            engine.input_processor.request(
                prompts[seed],
                SamplingParams(
                    temperature=0.8 * (seed % 2),
                    seed=seed,
                    num_speculative_tokens=drafts,
                    **options,
                ),
            )
            for seed in seeds
        ]
        list(engine.run(requests))
        return [request.output() for request in requests]

    def bits(outputs):
        answers = [output.outputs[0] for output in outputs]
        return repr([(each.token_ids, each.logprobs) for each in answers])

    def afresh(seeds, drafts=0):
        engine.reset()
        return run(seeds, drafts)

    seeds = range(len(prompts))
    alone = [afresh([seed])[0] for seed in seeds]
    drafted = [afresh([seed], drafts=4)[0] for seed in seeds]
    batched, cached = afresh(seeds), run(seeds)
    metrics = [output.outputs[0].spec_decode_metrics for output in drafted]
    was_used = (
        any(each and each.num_accepted_draft_tokens for each in metrics),
        True,
        all(output.num_cached_tokens for output in cached),
    )
    expected = bits(alone)
    return {
        how: used and bits(outputs) == expected and "nan" not in expected
        for how, used, outputs in zip(CHECKS, was_used, (drafted, batched, cached), strict=True)
    }


def random_prompt(engine, length, seed):
    ids = range(engine.input_processor.vocab_size)
    return {"prompt_token_ids": random.Random(seed).choices(ids, k=length)}


def time_plain_decoding(job, engine, bandwidth, batch, **sampling):
    options = {"temperature": 0, "num_speculative_tokens": 0} | sampling
    lengths = dict(zip(("input_length", "output_length"), job.lengths, strict=True))
    report = bench_latency(engine, options, batch_size=batch, iterations=2, warmups=1, **lengths)
    first, later = (row["p50_ms"] for row in report.rows)
    # A step looks one row up in the embedding table, and reads all the other weights.
    target, table = engine.target, engine.runner.model.embedding
    read = target.weight_bytes - target.backend.weight_bytes([table], target.precision)
    share = read / (later / 1000) / bandwidth
    print(
        f"Plain decoding, batch {batch}, {sampling or 'greedy'}: first token {first:.1f} ms, "
        f"then {later:.2f} ms a step, reading weights at {share:.0%} of the bandwidth."
    )
    return later, share


def time_speculation(job, engine):
    context, answer = job.lengths
    records = [PromptRecord("", random_prompt(engine, context, seed)) for seed in range(2)]
    sampling = {"temperature": 0, "max_tokens": answer, "ignore_eos": True}
    bench_speculation(engine, records, sampling, [None, 4]).print()


def steps_of(job):
    """Yields once the job is loaded, and then its result. A failure is a result too."""
    try:
        loaded = load(job)
        yield None
        yield measure(job, *loaded)
    except Exception as error:
        traceback.print_exc()
        yield from [Result([f"{type(error).__name__}: {error}".splitlines()[0]])] * 2


def serve(job, pipe):
    sys.stdout.reconfigure(line_buffering=True)
    for step in steps_of(job):
        pipe.send(step)
        if not pipe.recv():
            return


def run_together(jobs):
    """Yields the jobs' results. None is measured while another loads or is measured."""
    spawn, running = multiprocessing.get_context("spawn"), []
    for job in jobs:
        ours, theirs = spawn.Pipe()
        running.append(
            (process := spawn.Process(target=serve, args=(job, theirs), daemon=True), ours)
        )
        process.start()
        theirs.close()
    for _, pipe in running:
        with suppress(EOFError):
            pipe.recv()
    for process, pipe in running:
        try:
            pipe.send(True)
            result = pipe.recv()
            pipe.send(False)
        except (EOFError, OSError):
            process.join()
            result = Result([f"Its process ended with exit code {process.exitcode}."])
        process.join()
        yield result


def waves_of(jobs, free_bytes):
    """The jobs in order, in groups that fit the GPU together."""
    waves, used = [], math.inf
    for job in jobs:
        used += PROCESS_BYTES[job.format]
        if not waves or used > free_bytes:
            waves.append([])
            used = PROCESS_BYTES[job.format]
        waves[-1].append(job)
    return waves


def print_table(results):
    def marked(text, is_met):
        return text if is_met else f"{text} MISSED"

    print(f"\n{'':<22}{'ms a step':>10}{'of bandwidth':>24}{'16 rows / 1':>22}", *CHECKS, sep="  ")
    for job, (_, step_ms, share, sixteen, identical) in results.items():
        goal = FORMATS[job.format]
        speed = marked(f"{share:.0%} (aim {goal:.0%})", share >= goal) if goal else f"{share:.0%}"
        rows = marked(f"{sixteen:.2f} (aim {MOST_FOR_16_ROWS})", sixteen <= MOST_FOR_16_ROWS)
        verdicts = {True: "identical", False: "DIFFERENT", None: "not run"}
        same = [f"{verdicts[(identical or {}).get(how)]:>{len(how)}}" for how in CHECKS]
        print(
            f"{job.shape:<12}{job.format:<10}{step_ms:>10.2f}{speed:>24}{rows:>22}", *same, sep="  "
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument(
        "--formats",
        nargs="+",
        choices=FORMATS,
        default=["bfloat16", "int4"],
        help="the first is also timed with sampling, in a batch and with speculation",
    )
    parser.add_argument("--rehearse", action="store_true", help="tiny shapes, which need no GPU")
    args = parser.parse_args()
    if not args.rehearse and not torch.cuda.is_available():
        raise SystemExit("PyTorch finds no GPU here.")
    device = "cpu" if args.rehearse else "cuda"
    free = math.inf if args.rehearse else torch.cuda.mem_get_info()[0]

    with tempfile.TemporaryDirectory() as temporary:
        jobs, results = [], {}
        for shape in args.shapes:
            config = SHAPES[shape]
            if args.rehearse:
                config = config | {key: TINY[key] for key in TINY.keys() & config.keys()}
            model = write(Path(temporary, shape), config, device)
            short = config | {"num_hidden_layers": DRAFTER_LAYERS}
            drafter = write(Path(temporary, f"{shape}-drafter"), short, device, model)
            jobs += [
                Job(shape, name, model, drafter, name == args.formats[0], args.rehearse)
                for name in args.formats
            ]
        torch.cuda.empty_cache()
        try:
            for wave in waves_of(jobs, free):
                results.update(zip(wave, run_together(wave), strict=True))
        finally:  # Ctrl-C or a time limit still leaves what was measured
            print_table(results)
    faults = [f"{job.shape} in {job.format}: {f}" for job, r in results.items() for f in r.faults]
    if faults:
        raise SystemExit("\n".join(faults))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    main()
