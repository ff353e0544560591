"""A tied MLP speculator in IBM's layout, which has no reduced vocabulary."""

import torch
from torch import Tensor

from forerun.models.heads.mlp_speculator import embedding_weight
from forerun.training.methods.material import InitialHeads, Material, fit, normed, whiten
from forerun.training.training_batch import TrainingBatch

_STAGES = 3
# Lifts most values to where GELU is nearly straight, so that a linear fit comes through it.
_LIFT = 2.0
_GAIN = 0.8


def mlp(material: Material) -> InitialHeads:
    """Initializes an MLP speculator.

    Each stage starts as a linear fit of the target's next state.
    """
    vocabulary, width = material.head.shape
    embedding = normed(whiten(material.embedding, material.token_ids).rows)
    head, to_state = whiten(material.head, material.token_ids)
    size = (next(material.batches()).hidden @ to_state).square().mean().sqrt()

    def following(batch: TrainingBatch) -> tuple[Tensor, Tensor]:
        roots = batch.roots(batch.is_past_opening, 0)
        inputs = torch.cat([batch.hidden[roots], embedding[batch.tokens[roots]]], 1)
        return inputs, batch.hidden[roots + 1] @ to_state / size

    weight, bias = fit(map(following, material.batches()))
    table = embedding @ weight[:, width:].T + bias
    # A later stage takes the output of the one before as the target's state.
    later = weight[:, :width] @ torch.linalg.inv(to_state).T * size / _GAIN
    tensors = {
        "proj.0.weight": weight[:, :width],
        "proj.1.weight": _blind_to_the_lift(later),
        "emb.0.weight": table / embedding_weight(_STAGES, width),
        "ln.0.weight": material.zeros(width) + _GAIN,
        "ln.0.bias": material.zeros(width) + _LIFT,
        "head.0.weight": size * _blind_to_the_lift(head),
    }
    config = {
        "model_type": "mlp_speculator",
        "architectures": ["MLPSpeculatorPreTrainedModel"],
        "vocab_size": vocabulary,
        "emb_dim": width,
        "inner_dim": width,
        "n_predict": _STAGES,
        "top_k_tokens_per_head": [4, 3, 2],
        "n_candidates": 5,
        "tie_weights": True,
        "scale_input": False,
    }
    return InitialHeads(config, {f"speculator.{name}": tensor for name, tensor in tensors.items()})


def _blind_to_the_lift(matrix: Tensor) -> Tensor:
    """The matrix with rows that sum to zero, which ignore what is added to all inputs."""
    return matrix - matrix.mean(1, keepdim=True)
