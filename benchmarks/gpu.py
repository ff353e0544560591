"""Times a 7B shape on the GPU, with random weights so that it needs no network.

The drafter is the model's first two layers. The later layers' outputs are scaled down so that it
often agrees: its acceptance rate is thus made up, and every cost is real.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

import tokenizers
import torch
from random_model import SHAPES, Lister
from safetensors.torch import save_file

from forerun.bench.latency import bench_latency
from forerun.bench.rows import bench_rows
from forerun.bench.speculation import bench_speculation
from forerun.config.engine import EngineConfig
from forerun.engine.loader import load_engine
from forerun.models.architectures import architecture_of
from forerun.models.model import ModelConfig
from forerun.prompt_files import PromptRecord

CONFIG = SHAPES["llama-2-7b"] | {
    "model_type": "llama",
    "dtype": "bfloat16",
    "max_position_embeddings": 4096,
}
DRAFTER_LAYERS = 2
LATE_SCALE = 0.03
CONTEXT, ANSWER = 512, 128  # tokens
DEVICE = "cuda"
FORMATS = ("bfloat16", "int8", "int4")


def tensors_of(config):
    """A model's tensors by name: the shape, and the deviation to draw with, or None for ones."""
    lister, model_config = Lister(), ModelConfig("random", config)
    architecture_of(model_config)(model_config, lister)
    tensors = {name: (vector.shape, None) for name, vector in lister.vectors.items()}
    for matrix in lister.matrices:
        deviation, parts = 1.0 if "embed" in matrix.name else 0.02, matrix.name.split(".")
        if parts[-1] in ("o_proj", "down_proj") and int(parts[2]) >= DRAFTER_LAYERS:
            deviation *= LATE_SCALE
        tensors[f"{matrix.name}.weight"] = (matrix.outputs, matrix.inputs), deviation
    return tensors


def write(folder, config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    words = {f"w{index}": index for index in range(config["vocab_size"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    weight_map = {}
    for name, (shape, deviation) in tensors_of(config).items():
        torch.manual_seed(random.Random(name).getrandbits(32))  # the same in both models
        values = torch.randn(shape, device=DEVICE) * deviation if deviation else torch.ones(shape)
        weight_map[name] = f"{name}.safetensors"
        save_file({name: values.bfloat16().cpu()}, folder / weight_map[name])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return str(folder)


def checked(engine):
    if "CUDA graphs" not in engine.target.backend.description:
        raise SystemExit("A start-up check failed.")
    return engine


def measure(engine, thorough):
    rows = bench_rows(engine, (2, 4, 8, 16, 32, 64, 128, 512), CONTEXT, iterations=15)
    rows.print()
    time_plain_decoding(engine, rows.curves["bandwidth"], 1)
    if thorough:
        time_plain_decoding(engine, rows.curves["bandwidth"], 1, temperature=0.8, top_p=0.95)
        time_plain_decoding(engine, rows.curves["bandwidth"], 32)
        time_speculation(engine, 0.0)
        time_speculation(engine, 0.8)


def time_plain_decoding(engine, bandwidth, batch, **sampling):
    options = {"temperature": 0, "num_speculative_tokens": 0} | sampling
    lengths = {"input_length": CONTEXT, "output_length": ANSWER, "iterations": 3, "warmups": 1}
    report = bench_latency(engine, options, batch_size=batch, **lengths)
    first, later = (row["p50_ms"] for row in report.rows)
    # A step looks one row up in the embedding table, and reads all the other weights.
    target, table = engine.target, engine.runner.model.embedding
    read = target.weight_bytes - target.backend.weight_bytes([table], target.precision)
    share = read / (later / 1000) / bandwidth
    print(
        f"Plain decoding, batch {batch}, {sampling or 'greedy'}: first token {first:.1f} ms, "
        f"then {later:.2f} ms a step, reading weights at {share:.0%} of the bandwidth."
    )


def time_speculation(engine, temperature):
    ids = range(CONFIG["vocab_size"])
    prompts = [random.Random(seed).choices(ids, k=CONTEXT) for seed in range(4)]
    records = [PromptRecord("", {"prompt_token_ids": prompt}) for prompt in prompts]
    sampling = {"temperature": temperature, "max_tokens": ANSWER, "ignore_eos": True}
    report = bench_speculation(engine, records, sampling, [None, 4])
    report.setup["temperature"] = f"temperature {temperature}"
    report.print()
    if any(row["identical"] < row["prompts"] for row in report.rows):
        raise SystemExit("Speculation changed an answer.")


def measure_formats(formats):
    with tempfile.TemporaryDirectory() as temporary:
        model = write(Path(temporary, "7b"), CONFIG)
        drafter = write(Path(temporary, "drafter"), CONFIG | {"num_hidden_layers": DRAFTER_LAYERS})
        for name in formats:
            config = EngineConfig(
                model,
                speculative_model=drafter,
                quantization=None if name == "bfloat16" else name,
                default_drafters=False,  # random models fall into loops, which lookup would exploit
                disable_log_stats=True,
            )
            measure(checked(load_engine(config)), thorough=name == formats[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--formats",
        nargs="+",
        choices=FORMATS,
        default=FORMATS,
        help="the first is also timed with sampling, in a batch and with speculation",
    )
    args = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("PyTorch finds no GPU here.")
    measure_formats(args.formats)


if __name__ == "__main__":
    main()
