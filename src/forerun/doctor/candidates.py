"""The drafter configurations that the doctor compares."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from forerun.checkpoints.heads import is_full_medusa
from forerun.config.engine import EngineConfig
from forerun.core.target import TargetModel


class Candidate(NamedTuple):
    """One engine config to try."""

    name: str
    config: EngineConfig
    is_optional: bool = False  # the user did not ask for it


def choose_candidates(
    target: TargetModel, given: Sequence[EngineConfig]
) -> tuple[Candidate, list[Candidate]]:
    """The baseline, which has only the default drafters, and the candidates to try in order."""
    has_own_heads = is_full_medusa(target.source.repository.json("config.json"))
    baseline = Candidate("default drafters", _with_default_drafters(given[0], has_own_heads))
    unnamed = "the model's own heads" if has_own_heads else "the options as given"
    candidates = [
        baseline if config == baseline.config else Candidate(name or unnamed, config)
        for name, config in ((c.speculative_model, c) for c in _lengths_to_try(given))
    ]
    if not (given[0].speculative_model or has_own_heads):
        candidates += [] if baseline in candidates else [baseline]
        for name in ["[self]", "[layerskip]"]:
            config = dataclasses.replace(baseline.config, speculative_model=name)
            candidates.append(Candidate(name, config, is_optional=True))
    return baseline, candidates


def _lengths_to_try(configs: Sequence[EngineConfig]) -> Iterator[EngineConfig]:
    """Each config with its given draft length, if it has one, and then with the automatic one."""
    for config in configs:
        if config.num_speculative_tokens:
            yield config
        yield dataclasses.replace(config, num_speculative_tokens=None)


def _with_default_drafters(config: EngineConfig, has_own_heads: bool) -> EngineConfig:
    return dataclasses.replace(
        config,
        default_drafters=True,
        # Lookup is among the default drafters, so naming it only displaces the model's heads.
        speculative_model="[ngram]" if has_own_heads else None,
        num_speculative_tokens=None,
        speculative_model_quantization=None,
        speculative_model_revision=None,
        speculative_method=None,
    )
