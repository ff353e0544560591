"""Writes heads in their published layouts."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch

from forerun import __version__
from forerun.backends.torch.weights import to_tensor
from forerun.checkpoints.heads import FORMAT_VERSION, HeadsCheckpoint
from forerun.core.target import TargetModel
from forerun.models.heads.heads_reader import HeadsReader
from forerun.models.heads.network import Heads
from forerun.training.files import save_tensors, save_text
from forerun.training.methods.eagle3 import OUTER_SETTINGS
from forerun.training.methods.material import InitialHeads
from forerun.training.methods.medusa import is_for_vllm

_CARD = """\
---
base_model: {quoted}
tags: [speculative-decoding, {method}, forerun]
---

# A drafter for {model}

This folder holds {description}, trained by `forerun train` {version} on text that the model wrote.
The drafter fits the weights with the fingerprint `{fingerprint}`, and speeds up decoding without
changing the tokens.

    forerun serve {model} --speculative-model THIS_FOLDER

## Training and results

{results}

The drafter derives from the model's weights, so the model's licence applies to it.
"""


def in_memory(checkpoint: HeadsCheckpoint) -> InitialHeads:
    """The checkpoint's config and tensors, in memory."""
    cpu = torch.device("cpu")
    tensors = {name: to_tensor(t.read(), cpu) for name, t in checkpoint.tensors.items()}
    return InitialHeads(checkpoint.config, tensors)


def as_read(reader: HeadsReader, dtype: torch.dtype) -> InitialHeads:
    """The tensors that a network has read, as floats, whatever format they were stored in."""
    cpu = torch.device("cpu")
    tensors = {name: to_tensor(vector, cpu) for name, vector in reader.vectors.items()}
    tensors |= {f"{m.name}.weight": to_tensor(m.read(), cpu).to(dtype) for m in reader.matrices}
    return InitialHeads({"model_type": "mtp"}, joined(tensors, reader))


def joined(tensors: dict[str, torch.Tensor], reader: HeadsReader) -> dict[str, torch.Tensor]:
    """The tensors, with each matrix that the network reads in parts put together again."""
    tensors = tensors.copy()
    for name, parts in reader.splits.items():
        rows = torch.cat([tensors.pop(f"{part}.weight").detach() for part in parts])
        tensors[f"{name}.weight"] = rows[np.concatenate(list(parts.values())).argsort()]
    return tensors


def stored_type(target: TargetModel) -> torch.dtype:
    return torch.float32 if target.precision.exact else torch.bfloat16


def write_heads(folder: Path, heads: InitialHeads, method: str, target: TargetModel) -> None:
    source = target.source
    # A folder's name must lead to it from wherever the drafter is used.
    is_local = source.repository.folder and Path(source.name).exists()
    name = str(Path(source.name).absolute()) if is_local else source.name
    config = heads.config | {"base_model_name_or_path": name}
    if method == "eagle3":
        config = OUTER_SETTINGS | config | _speculators_keys(name, target)
    config["forerun"] = {"format_version": FORMAT_VERSION, "base_fingerprint": source.fingerprint}

    dtype = stored_type(target)
    tensors = {
        key: tensor.to(dtype, copy=True) if tensor.is_floating_point() else tensor
        for key, tensor in heads.tensors.items()
    }
    is_original = method == "medusa" and not is_for_vllm(tensors)
    folder.mkdir(exist_ok=True)
    save_tensors(folder / f"{'medusa_lm_head' if is_original else 'model'}.safetensors", tensors)
    save_text(folder / "config.json", json.dumps(config, indent=2, sort_keys=True) + "\n")


def write_card(
    folder: Path, method: str, network: Heads, target: TargetModel, results: list[str]
) -> None:
    card = _CARD.format(
        quoted=json.dumps(target.source.name),
        model=target.source.name,
        method=method,
        description=network.description,
        version=__version__,
        fingerprint=target.source.fingerprint,
        results="\n".join(f"- {line}" for line in results),
    )
    save_text(folder / "README.md", card)


def _speculators_keys(base_name: str, target: TargetModel) -> dict[str, Any]:
    greedy = {"speculative_tokens": 3, "verifier_accept_k": 1, "accept_tolerance": 0.0}
    architectures = target.source.repository.json("config.json").get("architectures", [])
    return {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "speculators_version": "0.9.0",  # whose layout this is
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", **greedy}],
            "verifier": {"name_or_path": base_name, "architectures": architectures},
        },
    }
