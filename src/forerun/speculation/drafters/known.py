"""The published drafters that `--speculative-model auto` chooses among."""

import os
import re
from dataclasses import replace
from typing import NamedTuple

from forerun.config.engine import EngineConfig
from forerun.core.target import TargetModel
from forerun.models.architectures import gemma4, gpt_oss, lfm, llama, qwen2, qwen3, qwen3_5
from forerun.models.source import ModelSource
from forerun.utils.log import logger


class KnownDrafter(NamedTuple):
    """A drafter on the hub, and why it suits a model."""

    name: str
    reason: str


class _Family(NamedTuple):
    """Models that share an architecture and a vocabulary."""

    architectures: tuple[type, ...]
    vocab_sizes: tuple[int, ...]


class _ForModel(NamedTuple):
    """A drafter that reads the hidden states of one model."""

    model: str
    width: int
    layers: int
    kind: str
    repository: str  # with {} for the model
    needs_name: bool = False  # another model has the same sizes


class _ForFamily(NamedTuple):
    """A draft model, which pays beside any model of its family that is large enough."""

    family: str
    least_width: int
    kind: str
    repository: str


_QWEN3_5 = _Family((qwen3_5.Qwen35, qwen3_5.Qwen35Moe), (248320,))
_QWEN3 = _Family((qwen3.Qwen3, qwen3.Qwen3Moe), (151936,))
_QWEN2_5 = _Family((qwen2.Qwen2,), (151936, 152064))
_GEMMA4 = _Family((gemma4.Gemma4, gemma4.Gemma4Unified), (262144,))
_GPT_OSS = _Family((gpt_oss.GptOss,), (201088,))
_LFM2 = _Family((lfm.Lfm2, lfm.Lfm2Moe), (65536, 128000))
_LLAMA3 = _Family((llama.Llama,), (128256,))
_SMOLLM2 = _Family((llama.Llama,), (49152,))

_DFLASH = "DFlash", "z-lab/{}-DFlash"
_DSPARK = "DSpark", "LiquidAI/{}-DSpark"
_ASSISTANT = "an assistant", "google/{}-assistant"
# Each is published by the makers of the model or of the method. The first that fits is chosen.
_KNOWN: dict[_Family, list[_ForModel | _ForFamily]] = {
    _QWEN3_5: [
        _ForModel("Qwen3.5-4B", 2560, 32, *_DFLASH),
        _ForModel("Qwen3.5-9B", 4096, 32, *_DFLASH),
        _ForModel("Qwen3.5-27B", 5120, 64, *_DFLASH, needs_name=True),
        _ForModel("Qwen3.6-27B", 5120, 64, *_DFLASH, needs_name=True),
        _ForModel("Qwen3.8-27B", 5120, 64, "DFlash2", "z-lab/{}-DFlash2", needs_name=True),
        _ForModel("Qwen3.5-35B-A3B", 2048, 40, *_DFLASH, needs_name=True),
        _ForModel("Qwen3.6-35B-A3B", 2048, 40, *_DFLASH, needs_name=True),
        _ForModel("Qwen3.5-122B-A10B", 3072, 48, *_DFLASH),
    ],
    _QWEN3: [
        _ForModel("Qwen3-4B", 2560, 36, "DFlash", "z-lab/{}-DFlash-b16"),
        _ForModel("Qwen3-8B", 4096, 36, "DFlash", "z-lab/{}-DFlash-b16"),
        _ForModel("Qwen3-Coder-30B-A3B", 2048, 48, *_DFLASH, needs_name=True),
        _ForFamily("Qwen3", 4096, "PARD", "amd/PARD-Qwen3-0.6B"),
    ],
    _QWEN2_5: [_ForFamily("Qwen2.5", 3584, "PARD", "amd/PARD-Qwen2.5-0.5B")],
    _GEMMA4: [
        _ForModel("gemma-4-E2B-it", 1536, 35, *_ASSISTANT),
        _ForModel("gemma-4-E4B-it", 2560, 42, *_ASSISTANT),
        _ForModel("gemma-4-12B-it", 3840, 48, *_ASSISTANT),
        _ForModel("gemma-4-26B-A4B-it", 2816, 30, *_ASSISTANT),
        _ForModel("gemma-4-31B-it", 5376, 60, *_ASSISTANT),
    ],
    _GPT_OSS: [
        _ForModel("gpt-oss-20b", 2880, 24, *_DFLASH),
        _ForModel("gpt-oss-120b", 2880, 36, *_DFLASH),
    ],
    _LFM2: [
        _ForModel("LFM2.5-1.2B-Instruct", 2048, 16, *_DSPARK, needs_name=True),
        _ForModel("LFM2.5-2.6B", 2048, 30, *_DSPARK, needs_name=True),
        _ForModel("LFM2.5-8B-A1B", 2048, 24, *_DSPARK, needs_name=True),
    ],
    _LLAMA3: [
        _ForModel(
            "Llama-3.1-8B", 4096, 32, "DFlash", "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat", True
        ),
        _ForFamily("Llama 3", 4096, "PARD", "amd/PARD-Llama-3.2-1B"),
    ],
    _SMOLLM2: [
        _ForFamily("SmolLM2", 2048, "a draft model", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    ],
}


def known_drafter(source: ModelSource) -> KnownDrafter | None:
    """The best published drafter for a model, by its sizes and name. Nothing is downloaded."""
    model, names = source.outline, [source.name]
    if gguf := source.repository.gguf:
        names.append(str(gguf.metadata.values.get("general.name")))
    for family, entries in _KNOWN.items():
        if type(model) not in family.architectures or model.vocab_size not in family.vocab_sizes:
            continue
        for entry in entries:
            if isinstance(entry, _ForFamily):
                if model.hidden_size >= entry.least_width:
                    reason = f"{entry.kind} with the tokens of {entry.family}, and far smaller"
                    return KnownDrafter(entry.repository, reason)
            elif (entry.width, entry.layers) == (model.hidden_size, len(model.layers)):
                is_named = any(_letters(entry.model) in _letters(name) for name in names)
                if is_named or not entry.needs_name:
                    alike = "name and sizes" if is_named else "sizes"
                    reason = f"{entry.kind} made for {entry.model}, whose {alike} this model has"
                    return KnownDrafter(entry.repository.format(entry.model), reason)
    return None


def resolve_auto(config: EngineConfig, source: ModelSource) -> EngineConfig:
    """The config with a known drafter in place of `auto`, or else with the default ones."""
    if config.speculative_model != "auto" or os.path.isdir("auto"):
        return config
    if config.num_speculative_tokens == 0:
        return config
    if known := known_drafter(source):
        logger.info("The best known drafter for %s is %s: %s.", source.name, *known)
        return replace(config, speculative_model=known.name)
    logger.info(
        "No published drafter is known for %s, so the default ones run, with its MTP layer if it "
        "has one. `forerun train` can make another.",
        source.name,
    )
    return replace(config, speculative_model=None, speculative_model_quantization=None)


def suggest_drafter(target: TargetModel) -> None:
    """Names the drafter that `auto` would choose, if there is one."""
    if target.config.task != "embed" and (known := known_drafter(target.source)):
        logger.info(
            "%s may be faster (%s). `--speculative-model auto` downloads and uses it.", *known
        )


def _letters(name: str) -> str:
    """A name without its case and punctuation, which copies and conversions change."""
    return re.sub(r"[^a-z0-9]", "", name.lower())
