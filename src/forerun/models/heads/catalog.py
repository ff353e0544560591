"""The kinds of draft heads, and the function that builds one from its checkpoint."""

from collections.abc import Callable

from forerun.checkpoints.heads import HeadsCheckpoint
from forerun.checkpoints.tokenizer import Tokenizer
from forerun.errors import ModelError
from forerun.models.heads.eagle import Eagle, Eagle3
from forerun.models.heads.heads_reader import HeadsReader
from forerun.models.heads.medusa import Medusa
from forerun.models.heads.mlp_speculator import MlpSpeculator
from forerun.models.heads.network import Heads
from forerun.models.model import Model, ModelConfig

_NETWORKS: dict[str, Callable[[ModelConfig, HeadsReader], Heads]] = {
    network.method: network for network in (Medusa, Eagle, Eagle3, MlpSpeculator)
}


def read_heads(
    checkpoint: HeadsCheckpoint, base: Model, tokenizer: Tokenizer
) -> tuple[Heads, HeadsReader]:
    """Checks every tensor and setting against the target `base`, and reads no matrix."""
    name = checkpoint.repository.name
    if not checkpoint.config and checkpoint.method != "medusa":
        raise ModelError(
            f"{name} holds {checkpoint.method} heads but no config.json, whose settings their "
            "tensors do not show; put it back."
        )
    weights = HeadsReader(name, checkpoint.tensors, base, len(tokenizer.vocabulary))
    network = _NETWORKS[checkpoint.method](ModelConfig(name, checkpoint.config), weights)
    weights.check_all_used(network.description)
    return network, weights
