"""Times decoding and prefill with a random LoRA adapter on all linear layers, and without it.

    lora.py MODEL [QUANTIZATION] [--rank 16] [--rounds 7] [--sequences 1]

The two take turns in one engine, without speculation. The figures are medians over the rounds.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from forerun import LLM, LoRARequest, SamplingParams
from forerun.checkpoints.repository import Repository
from forerun.models.source import ModelSource

PROMPT_TOKENS = 128
MAX_TOKENS = 48


def write_adapter(model: str, rank: int, folder: Path) -> None:
    source, random = ModelSource(Repository(model)), np.random.default_rng(0)
    tensors = {}
    for matrix in source.reader.matrices:
        if matrix not in source.reader.tables and matrix not in source.reader.parts:
            for part, shape in {"A": (rank, matrix.inputs), "B": (matrix.outputs, rank)}.items():
                values = 0.01 * random.standard_normal(shape, np.float32)
                tensors[f"base_model.model.{matrix.name}.lora_{part}.weight"] = values
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": rank}))


def rates(llm: LLM, adapter: LoRARequest | None, sequences: int) -> tuple[float, float]:
    """Tokens a second, of decoding and of prefill."""
    prompts = [[2 + own] * (PROMPT_TOKENS // sequences) for own in range(sequences)]
    params = SamplingParams(temperature=0, max_tokens=MAX_TOKENS, ignore_eos=True)
    times = [o.metrics for o in llm.generate(prompts, params, lora_request=adapter, use_tqdm=False)]
    decoding = times[-1].last_token_time - times[-1].first_token_time
    prefill = times[-1].first_token_time - times[0].first_scheduled_time
    return sequences * (MAX_TOKENS - 1) / decoding, sum(map(len, prompts)) / prefill


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("quantization", nargs="?")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--sequences", type=int, default=1)
    args = parser.parse_args()
    llm = LLM(
        args.model,
        quantization=args.quantization,
        enable_lora=True,
        num_speculative_tokens=0,
        enable_prefix_caching=False,
        disable_log_stats=True,
    )
    with tempfile.TemporaryDirectory() as folder:
        write_adapter(args.model, args.rank, Path(folder))
        both = None, LoRARequest("random", 1, folder)
        rounds = [[rates(llm, own, args.sequences) for own in both] for _ in range(args.rounds + 1)]
    base, adapted = np.array(rounds[1:]).transpose(1, 2, 0)  # the first round only warms up
    for at, name in enumerate(("Decoding", "Prefill")):
        print(
            f"{name}: {np.median(base[at]):.1f} tokens/s, and {np.median(adapted[at]):.1f} with "
            f"rank {args.rank}: {np.median(adapted[at] / base[at]):.3f} of the base"
        )


if __name__ == "__main__":
    main()
