"""Writes heads in their published layouts."""

import json
from pathlib import Path
from typing import Any

import torch

from forerun import __version__
from forerun.backends.torch.weights import to_tensor
from forerun.checkpoints.heads import FORMAT_VERSION, HeadsCheckpoint
from forerun.core.target import TargetModel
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

This folder holds {description}, made by `forerun train` {version} from text that the model wrote.
They fit the weights with the fingerprint `{fingerprint}`, and speed up decoding without changing
its tokens.

    forerun serve {model} --speculative-model THIS_FOLDER

## Training and results

{results}

They derive from the model's weights, so its licence applies to them.
"""


def in_memory(checkpoint: HeadsCheckpoint) -> InitialHeads:
    """The checkpoint's config and tensors, in memory."""
    cpu = torch.device("cpu")
    tensors = {name: to_tensor(t.read(), cpu) for name, t in checkpoint.tensors.items()}
    return InitialHeads(checkpoint.config, tensors)


def write_heads(folder: Path, heads: InitialHeads, method: str, target: TargetModel) -> None:
    source = target.source
    # A folder's name must lead to it from wherever the drafter is used.
    is_local = source.repository.folder and Path(source.name).exists()
    name = str(Path(source.name).absolute()) if is_local else source.name
    config = heads.config | {"base_model_name_or_path": name}
    if method == "eagle3":
        config = OUTER_SETTINGS | config | _speculators_keys(name, target)
    config["forerun"] = {"format_version": FORMAT_VERSION, "base_fingerprint": source.fingerprint}

    dtype = torch.float32 if target.precision.exact else torch.bfloat16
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
