"""Finds the text model in a checkpoint that also sees or hears."""

from forerun.checkpoints.weight_reader import WeightReader
from forerun.models.model import ModelConfig

_TOWERS = (
    *("visual", "vision_tower", "vision_embedder", "multi_modal_projector", "embed_vision"),
    *("audio_tower", "embed_audio"),
)


def text_config_of(config: ModelConfig, weights: WeightReader, tied: bool) -> ModelConfig:
    """The text model's config. Its tensors get a plain causal LM's names, and the other models'
    are left unread. `tied` is the outer config's default for tie_word_embeddings."""
    weights.rename("model.language_model.", "model.")
    weights.rename("language_model.", "")
    weights.ignore_under(*(f"{wrapper}{tower}." for tower in _TOWERS for wrapper in ("", "model.")))
    config.ignore("vision_config", "audio_config", "language_model_only")
    text = config.section("text_config")
    # The outer config decides, as in transformers.
    tied = config.flag("tie_word_embeddings", text.flag("tie_word_embeddings", False) or tied)
    config.ignore(*(key for key in text.values if config.values.get(key) == text.values[key]))
    return text.with_values(tie_word_embeddings=tied)
