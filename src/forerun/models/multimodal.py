"""Finds the text model in a checkpoint that also sees or hears."""

import re
from collections.abc import Callable

from forerun.checkpoints.weight_reader import WeightReader
from forerun.models.model import Model, ModelConfig

TOWERS = (
    *("visual", "vision_tower", "vision_embedder", "multi_modal_projector", "embed_vision"),
    *("audio_tower", "embed_audio"),
)

_IMAGE_KEY = re.compile("projector|image|vision|tile|patch|pixels|thumbnail|downsample")


def text_config_of(config: ModelConfig, weights: WeightReader, tied: bool) -> ModelConfig:
    """The text model's config. Its tensors get a plain causal LM's names, and the other models'
    are left unread. `tied` is the outer config's default for tie_word_embeddings."""
    weights.rename("model.language_model.", "model.")
    weights.rename("language_model.", "")
    weights.ignore_under(*(f"{wrapper}{tower}." for tower in TOWERS for wrapper in ("", "model.")))
    config.ignore("vision_config", "audio_config", "language_model_only")
    config.ignore(*filter(_IMAGE_KEY.search, config.values))
    text = config.section("text_config")
    # The outer config decides, as in transformers.
    tied = config.flag("tie_word_embeddings", text.flag("tie_word_embeddings", False) or tied)
    config.ignore(*(key for key in text.values if config.values.get(key) == text.values[key]))
    return text.with_values(tie_word_embeddings=tied)


def text_model(
    architecture: Callable[[ModelConfig, WeightReader], Model], tied: bool = False
) -> Callable[[ModelConfig, WeightReader], Model]:
    """The architecture of multimodal checkpoints whose text model has this one."""
    return lambda config, weights: architecture(text_config_of(config, weights, tied), weights)
