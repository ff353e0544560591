"""Medusa heads in vLLM's layout, the only one that can reduce the vocabulary."""

from functools import partial

from torch import Tensor

from forerun.checkpoints.heads import FULL_MEDUSA_PREFIX
from forerun.models.heads.network import Heads
from forerun.training.methods.material import InitialHeads, Material, fit
from forerun.training.training_batch import TrainingBatch

_HEADS = 3


def medusa(material: Material) -> InitialHeads:
    """Initializes Medusa heads.

    Each projection is the target's LM head, after a linear fit of the state that many tokens on.
    The blocks start at nothing, and learn what the fit misses.
    """
    ids, width = material.token_ids, material.head.shape[1]

    def ahead(depth: int, batch: TrainingBatch) -> tuple[Tensor, Tensor]:
        roots = batch.roots(batch.is_past_opening, depth)
        return batch.hidden[roots], batch.hidden[roots + depth + 1]

    head = material.head[ids] - material.head[ids].mean(0)
    tensors = {"token_map": ids}
    for depth in range(_HEADS):
        weight, _ = fit(map(partial(ahead, depth), material.batches()), has_bias=False)
        tensors[f"blocks.{depth}.layers.0.weight"] = material.zeros(width, width)
        tensors[f"blocks.{depth}.layers.0.bias"] = material.zeros(width)
        tensors[f"lm_heads.{depth}.weight"] = head @ weight
    config = {
        "model_type": "medusa",
        "architectures": ["MedusaModel"],
        "hidden_size": width,
        "vocab_size": len(material.head),
        "truncated_vocab_size": len(ids),
        "num_heads": _HEADS,
        "num_hidden_layers": 1,
        "medusa_fc_bias": True,
    }
    return InitialHeads(config, tensors)


def without_backbone(stored: InitialHeads, network: Heads) -> InitialHeads:
    """The heads of a full Medusa model, in the original layout."""
    if is_for_vllm(stored.tensors):
        return stored
    tensors = {name.removeprefix(FULL_MEDUSA_PREFIX): t for name, t in stored.tensors.items()}
    layers = sum(name.startswith("0.") and name.endswith("linear.weight") for name in tensors)
    return InitialHeads({"medusa_num_heads": network.depth, "medusa_num_layers": layers}, tensors)


def is_for_vllm(tensors: dict[str, Tensor]) -> bool:
    return any("blocks." in name for name in tensors)
