"""Finds draft heads in a repository. Their tensors' names say what they are, whatever the config
says: a published EAGLE config is that of a one-layer Llama."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from forerun.checkpoints.mtp_names import mtp_names
from forerun.checkpoints.quantized.scheme import Scheme
from forerun.checkpoints.repository import Repository
from forerun.checkpoints.settings import Settings
from forerun.checkpoints.stored import StoredTensor
from forerun.checkpoints.tensors import open_file, weight_files
from forerun.errors import ModelError

# The first of these that any name matches. Each method has several, so that a checkpoint which
# has lost a tensor is still recognised, and refused for that tensor.
_SIGNS = {
    "assistant": r"(pre|post)_projection\.weight",
    "eagle3": r"midlayer\..*|d2t|t2d|(model\.)?layers\.0\.hidden_norm\.weight",
    "eagle": r"(model\.)?fc\.(weight|bias)|layers\.0\.post_attention_layernorm\.weight",
    "mlp_speculator": r"(speculator\.)?(emb|proj|head)\.\d+\.weight",
    "medusa": r"medusa_heads?\..*|\d+\.\d+\.linear\.weight|blocks\.\d+\.layers\.\d+\.weight",
}
_ASSISTANT_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")
_MEDUSA_FILES = ("medusa_lm_head.safetensors", "medusa_lm_head.pt")
_WEIGHT_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin")
# Trainers and test suites leave these beside the weights.
_NO_WEIGHTS = re.compile(r"(expected|training_args|optimizer|scheduler|rng_state).*")
# Heads have no more layers than this, so a deeper model is known without its download.
_MOST_LAYERS = 4
_BACKBONE = re.compile(r"model\..*|lm_head\.weight")
_FIRST_LAYER = re.compile(r"((model|backbone|language_model)\.)*layers\.0\.")
# A model that was saved without its wrapper has these. EAGLE 1's first layer has no input norm.
_BARE_MODEL = {"layers.0.input_layernorm.weight", "norm.weight"}
FULL_MEDUSA_PREFIX = "medusa_head."
# Of what `forerun train` writes, under the key "forerun" of the config.
FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False)
class HeadsCheckpoint:
    """The method, config and unread tensors of a checkpoint of draft heads."""

    repository: Repository
    method: str  # medusa, eagle, eagle3, mlp_speculator, mtp, assistant, or a block drafter's
    config: dict[str, Any]  # empty if there is no config.json
    tensors: dict[str, StoredTensor]  # without those of a model that they are stored with
    has_backbone: bool
    scheme: Scheme | None = None  # of that model, if it is quantized
    files: Sequence[Path] = ()  # set where the packed weights are worth caching

    def base_if_other_than(self, target: Repository, fingerprint: Callable[[], str]) -> str | None:
        """The model that the heads were made for, if they name one and it is not the target.

        The target's `fingerprint` decides, where the heads record one. Otherwise its name does.
        """
        if self.has_backbone:
            return None if self.repository.same_as(target) else self.repository.name
        base = _named_base(self.config)
        if recorded := (self.config.get("forerun") or {}).get("base_fingerprint"):
            is_same = recorded == fingerprint()
            return None if is_same else f"other weights ({base}, fingerprint {recorded})"
        if base is None:
            return None
        # A copy may lie anywhere, and the hub's cache keeps org/name in models--org--name.
        place = target.folder.resolve() if target.folder else Path(target.name)
        if place.parent.name == "snapshots":
            place = Path(place.parent.parent.name.rpartition("--")[2])
        own = {place.name.lower(), Path(target.name).name.lower()}
        return None if Path(base).name.lower() in own else base


def find_heads(repository: Repository) -> HeadsCheckpoint | None:
    """The repository's draft heads, or None if it holds an ordinary model."""
    if repository.gguf:
        return gguf_heads(repository) if _is_drafter_alone(repository) else None
    config = repository.json("config.json")
    _check_version(Settings(repository.name, config))
    _check_kind(repository.name, config)
    layers = config.get("num_hidden_layers")
    is_deep = isinstance(layers, int) and layers > _MOST_LAYERS
    if is_deep and not (repository.folder or is_full_medusa(config)):
        return None
    try:
        files = _weight_files(repository)
    except ModelError:
        if _speaks_of_heads(config):
            raise
        return None  # the loader of whole models knows more formats, and has its own words
    tensors = {name: tensor for path in files for name, tensor in open_file(path).items()}
    if (
        tensors.keys() >= _BARE_MODEL
        and not any(name.startswith("fc.") for name in tensors)
        and not _speaks_of_heads(config)
    ):
        return None
    if (mtp := mtp_tensors(tensors)) and not any(map(_FIRST_LAYER.match, tensors)):
        return HeadsCheckpoint(repository, "mtp", config, mtp, False, files=files)
    for method, sign in _SIGNS.items():
        if any(re.fullmatch(sign, name) for name in tensors):
            has_backbone = method == "medusa" and any(name.startswith("model.") for name in tensors)
            if has_backbone:
                tensors = {name: t for name, t in tensors.items() if not _BACKBONE.fullmatch(name)}
            return HeadsCheckpoint(repository, method, config, tensors, has_backbone)
    if any(name.startswith("model.") for name in tensors):
        repository.require("config.json")  # a whole model, which may lack only that
    if "model_type" not in config or str(config["model_type"]) in _SIGNS:
        raise ModelError(
            f"{repository.name} is neither a model nor draft heads: its tensors "
            f"have unknown names, such as {min(tensors, default='none')}; see docs/heads.md for "
            "the layouts."
        )
    return None


def mtp_tensors(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Those of a checkpoint's tensors that belong to MTP layers, without their wrappers' names."""
    return {new: tensors[name] for name, new in mtp_names(tensors).items()}


def gguf_heads(repository: Repository) -> HeadsCheckpoint | None:
    """The assistant that a GGUF file is, or the MTP layer that it holds."""
    from forerun.checkpoints.gguf.architectures import translation_of  # a slow import

    assert repository.gguf
    translation, files = translation_of(repository.gguf), repository.gguf.paths
    if translation.model_type in _ASSISTANT_TYPES:
        config, tensors = translation.config, translation.tensors()
        return HeadsCheckpoint(repository, "assistant", config, tensors, False, files=files)
    if not (tensors := translation.mtp_tensors()):
        return None
    has_backbone = not _is_drafter_alone(repository)
    return HeadsCheckpoint(repository, "mtp", {}, tensors, has_backbone, files=files)


def _is_drafter_alone(repository: Repository) -> bool:
    """Whether it is a GGUF file of an assistant or DFlash, or an MTP layer without its model."""
    if not (model := repository.gguf):
        return False
    if model.tensors.keys() & {"nextn.pre_projection.weight", "fc.weight", "dflash_fc.weight"}:
        return True
    has_mtp = any(".nextn." in name for name in model.tensors)
    return has_mtp and not any(name.startswith("blk.0.") for name in model.tensors)


def is_full_medusa(config: Mapping[str, Any]) -> bool:
    return "medusa_num_heads" in config and "num_attention_heads" in config


def base_of_heads(repository: Repository) -> str | None:
    """The model that these heads name, or None if the repository does not hold heads alone."""
    config = repository.json("config.json")
    if not (_speaks_of_heads(config) or _is_drafter_alone(repository)) or is_full_medusa(config):
        return None
    base = _named_base(config)
    if base is None:
        raise ModelError(
            f"{repository.name} holds draft heads, and does not name their model; give the model "
            "first and these as speculative_model."
        )
    beside = repository.folder.resolve().parent / base if repository.folder else None
    return str(beside) if beside and beside.is_dir() else base


def _check_version(config: Settings) -> None:
    if (version := config.section("forerun").size("format_version", 1)) > FORMAT_VERSION:
        raise ModelError(
            f"{config.name} has format version {version}, and this forerun reads up to "
            f"{FORMAT_VERSION}; upgrade forerun."
        )


def _check_kind(name: str, config: dict[str, Any]) -> None:
    """Refuses drafters whose tensors would pass for EAGLE's."""
    kind = config.get("speculators_model_type") or ("dflash" if "dflash_config" in config else None)
    if kind and str(kind) not in (*_SIGNS, "mlp", "mtp"):
        named = str(config.get("architectures"))[:80]
        raise ModelError(
            f"{name} holds a {str(kind)[:40]} drafter ({named}), a kind that is not supported; "
            "see docs/drafters.md for those that are."
        )


def _speaks_of_heads(config: dict[str, Any]) -> bool:
    marks: tuple[str, ...] = (
        "medusa_num_heads",
        "speculators_config",
        "n_predict",
        "draft_vocab_size",
    )
    marks += ("dflash_config", "target_layer_ids")
    types = *_SIGNS, "mtp", *_ASSISTANT_TYPES
    return str(config.get("model_type")) in types or any(key in config for key in marks)


def _named_base(config: dict[str, Any]) -> str | None:
    base: Any = config
    for key in ("speculators_config", "verifier", "name_or_path"):
        base = base.get(key) if isinstance(base, dict) else None
    base = base or config.get("base_model_name_or_path")
    return base if isinstance(base, str) and base else None


def _weight_files(repository: Repository) -> list[Path]:
    for name in _MEDUSA_FILES:
        if path := repository.find(name):
            return [path]
    files = [
        path
        for path in (repository.folder.iterdir() if repository.folder else ())
        if path.suffix in _WEIGHT_SUFFIXES and not _NO_WEIGHTS.fullmatch(path.name)
    ]
    # Heads that were cut out by hand may lie in a file of any name.
    is_alone = len(files) == 1 and not any(files[0].parent.glob("*.index.json"))
    return files if is_alone else weight_files(repository)
