"""The kinds of draft heads, and the function that builds one from its checkpoint."""

from collections.abc import Callable
from weakref import WeakSet

from forerun.checkpoints.heads import HeadsCheckpoint
from forerun.checkpoints.tokenizer import Tokenizer
from forerun.errors import ModelError
from forerun.models.architectures.gemma4 import Gemma4
from forerun.models.heads.assistant import Assistant
from forerun.models.heads.eagle import Eagle, Eagle3
from forerun.models.heads.heads_reader import HeadsReader
from forerun.models.heads.medusa import Medusa
from forerun.models.heads.mlp_speculator import MlpSpeculator
from forerun.models.heads.mtp import can_have_mtp, read_mtp
from forerun.models.heads.network import Heads
from forerun.models.model import Model, ModelConfig
from forerun.models.unread import check_unread_keys

_NETWORKS: dict[str, Callable[[ModelConfig, HeadsReader], Heads]] = {
    **{network.method: network for network in (Medusa, Eagle, Eagle3, MlpSpeculator, Assistant)},
    "mtp": read_mtp,
}
_HARMLESS_KEYS = {
    # The tensors show these.
    *("hidden_size", "target_hidden_size", "emb_dim", "num_heads", "num_hidden_layers"),
    *("vocab_size", "draft_vocab_size", "truncated_vocab_size", "tie_word_embeddings"),
    *("medusa_fc_bias", "original_lm_head", "version"),
    # Other engines shape their trees by these. Here the planner does.
    *("max_paths", "topk", "n_candidates", "top_k_tokens_per_head", "speculators_config"),
    # Notes of training, and keys copied from the model's config.
    *("forerun", "speculators_model_type", "target_model_type", "embed_requires_grad"),
    *("max_window_layers", "decoder_sparse_step"),
}
_checked: WeakSet[HeadsCheckpoint] = WeakSet()


def can_have_own_drafter(model: Model) -> bool:
    """Whether models of its architecture may come with an MTP layer or an assistant."""
    return can_have_mtp(model) or isinstance(model, Gemma4)


def read_heads(
    checkpoint: HeadsCheckpoint, base: Model, tokenizer: Tokenizer
) -> tuple[Heads, HeadsReader]:
    """Checks every tensor and setting against the target `base`, and reads no matrix."""
    name = checkpoint.repository.name
    if not checkpoint.config and checkpoint.method not in ("medusa", "mtp"):
        raise ModelError(
            f"{name} holds {checkpoint.method} heads but no config.json, whose settings their "
            "tensors do not show; put it back."
        )
    known_tokens = len(tokenizer.vocabulary)
    weights = HeadsReader(name, checkpoint.tensors, base, known_tokens, checkpoint.scheme)
    config = ModelConfig(name, checkpoint.config)
    network = _NETWORKS[checkpoint.method](config, weights)
    weights.check_all_used(network.description)
    # Heads are read more than once, and a full model's keys are its backbone's.
    if checkpoint not in _checked and not checkpoint.has_backbone:
        check_unread_keys(config, _HARMLESS_KEYS)
        _checked.add(checkpoint)
    return network, weights
