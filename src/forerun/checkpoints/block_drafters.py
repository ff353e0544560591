"""Finds a DFlash, DFlash2 or DSpark drafter in a repository.

Each layout is translated into the flat config and the tensor names of DFlash's authors, in which
`target_layer_ids` names the layers whose outputs are read.
"""

from typing import Any

import numpy as np

from forerun.checkpoints.checkpoint import FolderCheckpoint
from forerun.checkpoints.heads import HeadsCheckpoint
from forerun.checkpoints.repository import Repository
from forerun.checkpoints.settings import Settings
from forerun.checkpoints.stored import StoredTensor
from forerun.checkpoints.tensors import open_file
from forerun.errors import ModelError

BLOCK_METHODS = ("dflash", "dflash2", "dspark")
_MUSE = "muse_glimmer_assistant"
_OTHER_NAMES = {
    "encoder.fc.weight": "fc.weight",
    "encoder.output_norm_enc.weight": "hidden_norm.weight",
    "candidate_selector.predecessor_codebook": "candidate_selector.predecessor_codebook.weight",
    "candidate_selector.successor_codebook": "candidate_selector.successor_codebook.weight",
}
# The weights whose rows follow the dimensions of an attention head.
_ROTATED = tuple(
    f"self_attn.{part}_{tensor}"
    for part in "qk"
    for tensor in ("proj.weight", "proj.bias", "norm.weight")
)


def _is_block_drafter(config: dict[str, Any]) -> bool:
    """Whether a config.json is that of a DFlash, DFlash2 or DSpark drafter, in any layout."""
    return (
        "dflash_config" in config
        or config.get("speculators_model_type") in BLOCK_METHODS
        or config.get("model_type") == _MUSE
        or config.keys() >= {"target_layer_ids", "mask_token_id"}
    )


def find_block_drafter(repository: Repository) -> HeadsCheckpoint | None:
    """The repository's block drafter, or None if it holds anything else."""
    if gguf := repository.gguf:
        from forerun.checkpoints.gguf.dflash import translate_dflash  # a slow import

        if not (translated := translate_dflash(gguf)):
            return None
        config, tensors = translated
        method = _method(config, tensors)
        return HeadsCheckpoint(repository, method, config, tensors, False, files=gguf.paths)
    stored = repository.json("config.json")
    if not _is_block_drafter(stored):
        return None
    config, own = _flat_config(Settings(repository.name, stored)), FolderCheckpoint(repository, {})
    if repository.find("mask_embedding.pt"):
        raise ModelError(
            f"{repository.name} keeps its mask's embedding in mask_embedding.pt, which is not "
            "read; convert it to GGUF, which holds that."
        )
    tensors = {
        _OTHER_NAMES.get(bare := name.removeprefix("model."), bare): tensor
        for path in own.files
        for name, tensor in open_file(path).items()
    }
    settings = Settings(repository.name, config)
    if not settings.flag("rope_is_neox_style", True):
        if own.scheme:  # whose codes are packed across the rows that have to move
            raise settings.not_implemented("rope_is_neox_style", "false for quantized weights")
        tensors = _with_halves_apart(tensors, settings.size("head_dim"))
    method = _method(config, tensors)
    return HeadsCheckpoint(repository, method, config, tensors, False, own.scheme, own.files)


def _method(config: dict[str, Any], tensors: dict[str, StoredTensor]) -> str:
    """The config counts too, so that a checkpoint which has lost a part is refused for that."""
    parts = {name.partition(".")[0] for name in tensors}
    if parts & {"markov_head", "confidence_head"} or config.get("markov_rank"):
        return "dspark"
    if "candidate_selector" in parts or config.get("selector_rank"):
        return "dflash2"
    return "dspark" if config.get("speculators_model_type") == "dspark" else "dflash"


def _flat_config(stored: Settings) -> dict[str, Any]:
    nested = ("transformer_layer_config", "dflash_config")
    decoder, own = (stored.section(key).values for key in nested)
    outer = {key: value for key, value in stored.values.items() if key not in nested}
    config = {**decoder, **{k: v for k, v in (outer | dict(own)).items() if v is not None}}
    flat = Settings(stored.name, config)
    if "causal" in config:
        config.setdefault("is_causal", config.pop("causal"))
    if "aux_hidden_state_layer_ids" in config:  # these name the layers whose inputs are read
        config["target_layer_ids"] = [
            at - 1 for at in flat.items("aux_hidden_state_layer_ids", int)
        ]
    if decoder:
        return _with_window_widened(stored.name, _of_speculators(flat))
    if config.get("model_type") == _MUSE:
        layers = flat.size("num_hidden_layers", high=4096)
        defaults = {"layer_types": ["sliding_attention"] * layers, "sliding_window": 2048}
        return _with_window_widened(stored.name, defaults | config | {"is_causal": False})
    return config


def _of_speculators(flat: Settings) -> dict[str, Any]:
    """The config with the conventions that speculators trains by."""
    kind = flat.raw("speculators_model_type")
    # It reads the embedding as it is stored, whatever the target multiplies that by.
    defaults: dict[str, Any] = {
        "input_embedding_scale": 1.0,
        "sample_from_anchor": kind == "dspark",
    }
    if flat.flag("sliding_window_non_causal", kind == "dflash2"):
        defaults["is_causal"] = False
    # Of rotary settings copied from the target it takes one set, and always rotates whole heads.
    ropes = flat.section("rope_parameters")
    rope = {
        **(ropes.section("sliding_attention").values or ropes.values),
        "partial_rotary_factor": 1.0,
    }
    return defaults | dict(flat.values) | {"rope_parameters": rope, "window_from_start": True}


def _with_window_widened(name: str, config: dict[str, Any]) -> dict[str, Any]:
    """For layouts whose window counts the tokens before a row, and not the row itself."""
    window = Settings(name, config).size("sliding_window", 0, low=0)
    return config | {"sliding_window": window + 1} if window else config


def _with_halves_apart(tensors: dict[str, StoredTensor], head_dim: int) -> dict[str, StoredTensor]:
    """Reorders the heads of a drafter that rotates neighbouring dimensions, as LFM's do, into two
    halves that rotate against each other."""

    def reordered(tensor: StoredTensor) -> StoredTensor:
        if not tensor.shape or tensor.shape[0] % head_dim or head_dim % 2:
            return tensor  # the network refuses such shapes by name
        pairs = np.arange(tensor.shape[0]).reshape(-1, head_dim // 2, 2)
        return tensor.rows(pairs.swapaxes(1, 2).ravel())

    return {name: reordered(t) if name.endswith(_ROTATED) else t for name, t in tensors.items()}
