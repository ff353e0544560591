"""Picks the drafters that the options call for."""

from pathlib import Path

from forerun.checkpoints.heads import find_heads, is_full_medusa
from forerun.checkpoints.repository import Repository
from forerun.core.target import TargetModel
from forerun.errors import OptionError
from forerun.speculation.drafter import AnyDrafter, Drafter, UserDrafter
from forerun.speculation.drafter_spec import DrafterResources, DrafterSpec
from forerun.speculation.drafters.grammar import GrammarDrafter
from forerun.speculation.drafters.heads.spec import heads_spec
from forerun.speculation.drafters.model.draft_model import draft_model
from forerun.speculation.drafters.model.layer_skip import layer_skip
from forerun.speculation.drafters.model.quantized_self import quantized_self
from forerun.speculation.drafters.ngram.datastore import Datastore
from forerun.speculation.drafters.ngram.lookup import LookupDrafter
from forerun.speculation.drafters.ngram.prediction import PredictionDrafter
from forerun.speculation.drafters.ngram.recycling import RecyclingDrafter
from forerun.speculation.drafters.ngram.retrieval import RetrievalDrafter
from forerun.speculation.speculator import DrafterSet
from forerun.utils.log import logger

_BUILT_IN_NAMES = {"lookup", "prediction", "recycling", "datastore", "model", "self", "layerskip"}
_BUILT_IN_NAMES |= {"medusa", "eagle", "eagle3", "mlp_speculator", "grammar"}


class DrafterSelection:
    """The drafters that the options choose, checked but not yet built.

    Everything that can be refused is refused here, before any weights are read.
    """

    def __init__(self, target: TargetModel) -> None:
        self._target = target
        config = target.config
        self._lookup = LookupDrafter(
            config.ngram_prompt_lookup_min, config.ngram_prompt_lookup_max, config.share_drafts
        )
        self._is_off = config.num_speculative_tokens == 0
        self.named: DrafterSpec | None = None
        self._extras: list[AnyDrafter] = []
        if self._is_off:
            return
        self.named = self._named_spec()
        self._extras += _user_drafters(config.drafters or ())
        if config.datastore:
            datastore = Datastore(Path(config.datastore).expanduser(), target.tokenizer)
            self._extras.append(RetrievalDrafter(datastore))
        if config.num_speculative_tokens and self.named and self._extras:
            logger.warning(
                "With num_speculative_tokens fixed, only the speculative model drafts; unset it "
                "to use %s too.",
                ", ".join(drafter.name for drafter in self._extras),
            )

    def build(self, resources: DrafterResources) -> DrafterSet:
        if self._is_off:
            return DrafterSet()
        config = self._target.config
        named = [self.named.build(resources)] if self.named else []
        prediction, grammar = PredictionDrafter(), GrammarDrafter()
        lookup: list[AnyDrafter] = [self._lookup] if config.default_drafters else []
        planned: list[AnyDrafter] = [prediction, *lookup, *self._extras, grammar, *named]
        if config.default_drafters:
            planned.append(RecyclingDrafter(config.share_drafts))
        fixed: list[AnyDrafter] = named or [prediction, *(self._extras or lookup), grammar]
        return DrafterSet(list(dict.fromkeys(planned)), fixed, chosen=self._extras + named)

    def describe(self, drafter_set: DrafterSet) -> str:
        length = self._target.config.num_speculative_tokens
        if self._is_off:
            return "off"
        names = [
            self.named.description
            if self.named and drafter is drafter_set.chosen[-1]
            else drafter.name
            for drafter in (drafter_set.fixed if length else drafter_set.planned)
            if not isinstance(drafter, PredictionDrafter | GrammarDrafter)
        ]
        size = f"chains of {length}" if length else "sized automatically"
        return f"{', '.join(names) or 'only from predictions'}; {size}"

    def _named_spec(self) -> DrafterSpec | None:
        config = self._target.config
        name = config.speculative_model
        if name is None:
            if own := self._own_heads():
                return own
            if config.speculative_model_quantization or config.speculative_model_revision:
                raise OptionError("A drafter's options are set, but no speculative_model is.")
            return None
        if name.startswith("["):
            self._check_method("draft_model")
        if name == "[ngram]":
            return DrafterSpec("lookup", lambda resources: self._lookup)
        if name == "[self]":
            return quantized_self(self._target)
        if name == "[layerskip]":
            return layer_skip(self._target)
        if name.startswith("["):
            raise OptionError(f"There is no drafter {name}; use [ngram], [self] or [layerskip].")
        repository = Repository(name, config.speculative_model_revision, config.download_dir)
        heads = find_heads(repository)
        self._check_method(heads.method if heads else "draft_model")
        return heads_spec(self._target, heads) if heads else draft_model(self._target, repository)

    def _own_heads(self) -> DrafterSpec | None:
        """The spec of a full Medusa model's own heads, or None for any other model."""
        repository = self._target.source.repository
        if not is_full_medusa(repository.json("config.json")):
            return None
        if heads := find_heads(repository):
            return heads_spec(self._target, heads)
        logger.warning(
            "The config of %s speaks of Medusa heads, but its weights hold none; name them as "
            "speculative_model.",
            repository.name,
        )
        return None

    def _check_method(self, found: str) -> None:
        config = self._target.config
        given = config.speculative_method
        # vLLM takes draft_model for any drafter, and eagle for any version of it.
        if given not in (None, "draft_model", found, found.removesuffix("3")):
            raise OptionError(
                f"The method is given as {given!r}, but that of {config.speculative_model} is "
                f"{found!r}; correct it, or leave it out."
            )


def _user_drafters(drafters: object) -> list[AnyDrafter]:
    if not isinstance(drafters, list | tuple) or not all(isinstance(d, Drafter) for d in drafters):
        raise OptionError("drafters must be a list of instances of forerun.Drafter.")
    names = [str(drafter.name) for drafter in drafters]
    for name in names:
        if name in _BUILT_IN_NAMES or names.count(name) > 1:
            raise OptionError(f"Another drafter is already called {name!r}; set a different name.")
    return list(map(UserDrafter, drafters, names))
