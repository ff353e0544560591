"""Applies `hf_overrides` to a model's config.json."""

from collections.abc import Mapping
from typing import Any


def with_overrides(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The config with `hf_overrides` applied.

    A key replaces the config's own. Only the text model is ever run, so a key is meant for that,
    whether or not the config or the overrides keep it under `text_config`.
    """
    nested = overrides.get("text_config")
    changes = dict(overrides)
    if isinstance(nested, Mapping):
        del changes["text_config"]
        changes |= nested
    merged = _replaced(config, changes)
    if isinstance(config.get("text_config"), Mapping) and "text_config" not in changes:
        for_text = {key: value for key, value in changes.items() if key not in _OF_THE_WRAPPER}
        merged["text_config"] = _replaced(config["text_config"], for_text)
    return merged


_OF_THE_WRAPPER = ("architectures", "model_type")


def _replaced(config: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """One level of a config with the changes applied.

    Configs spell the rotary settings in two ways: as `rope_theta` and `rope_scaling`, or in
    `rope_parameters`, perhaps by kind of layer. A change in one spelling beats both.
    """
    merged = {**config, **changes}
    own = config.get("rope_parameters")
    own = own if isinstance(own, Mapping) else {}
    by_layer = isinstance(own.get("full_attention"), Mapping)
    rope = dict(own["full_attention"] if by_layer else own)
    given = changes.get("rope_parameters")
    if isinstance(given, Mapping) and "full_attention" in given:
        return merged | {"rope_scaling": changes.get("rope_scaling")}
    if isinstance(given, Mapping):
        rope = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        merged |= {"rope_parameters": own, "rope_scaling": changes.get("rope_scaling") or given}
        if "rope_theta" in given:
            merged["rope_theta"] = rope["rope_theta"] = given["rope_theta"]
    elif "rope_scaling" in changes and not changes["rope_scaling"]:
        rope = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    rope |= {key: changes[key] for key in ("rope_theta", "partial_rotary_factor") if key in changes}
    if own:
        merged["rope_parameters"] = {**own, "full_attention": rope} if by_layer else rope
    return merged
