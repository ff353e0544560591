"""The drafter configurations that the doctor compares."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from forerun.checkpoints.heads import is_full_medusa
from forerun.checkpoints.mtp import find_mtp
from forerun.config.engine import EngineConfig
from forerun.core.target import TargetModel
from forerun.errors import ModelError
from forerun.models.heads.catalog import can_have_own_drafter
from forerun.models.source import ModelSource
from forerun.speculation.drafters.known import resolve_auto


class Candidate(NamedTuple):
    """One engine config to try."""

    name: str
    config: EngineConfig
    is_optional: bool = False  # the user did not ask for it


def choose_candidates(
    target: TargetModel, given: Sequence[EngineConfig]
) -> tuple[Candidate, list[Candidate]]:
    """The baseline, which has only the default drafters, and the candidates to try in order."""
    source = target.source
    has_own_heads = is_full_medusa(source.repository.json("config.json"))
    has_mtp = _has_mtp(source)
    own = _with_default_drafters(given[0], has_own_heads or has_mtp)
    baseline = Candidate("lookup and recycling" if has_mtp else "default drafters", own)
    unnamed = "the model's own heads" if has_own_heads else "the options as given"
    given = [replace(c, num_speculative_tokens=c.num_speculative_tokens or None) for c in given]
    given = [resolve_auto(config, source) for config in given]
    if has_mtp and given[0].default_drafters:  # by name it is refused, and not just left out
        given = [replace(c, speculative_model=c.speculative_model or "[mtp]") for c in given]
    candidates = [
        baseline if config == baseline.config else Candidate(name or unnamed, config)
        for name, config in ((c.speculative_model, c) for c in _lengths_to_try(given))
    ]
    if not (given[0].speculative_model or has_own_heads):
        candidates += [] if baseline in candidates else [baseline]
        for name in ["[self]", "[layerskip]"]:
            config = replace(baseline.config, speculative_model=name)
            candidates.append(Candidate(name, config, is_optional=True))
    return baseline, candidates


def _has_mtp(source: ModelSource) -> bool:
    """Whether the model brings a drafter of its own, even one that cannot be read."""
    try:
        found = can_have_own_drafter(source.outline)
        return found and find_mtp(source.repository, source.checkpoint) is not None
    except ModelError:
        return True


def _lengths_to_try(configs: Sequence[EngineConfig]) -> Iterator[EngineConfig]:
    """Each config with its given draft length, if it has one, and then with the automatic one."""
    for config in configs:
        if config.num_speculative_tokens:
            yield config
        yield replace(config, num_speculative_tokens=None)


def _with_default_drafters(config: EngineConfig, has_own_heads: bool) -> EngineConfig:
    return replace(
        config,
        default_drafters=True,
        # Lookup is among the default drafters, so naming it only displaces the model's heads.
        speculative_model="[ngram]" if has_own_heads else None,
        num_speculative_tokens=None,
        speculative_model_quantization=None,
        speculative_model_revision=None,
        speculative_method=None,
        parallel_drafting=None,
    )
