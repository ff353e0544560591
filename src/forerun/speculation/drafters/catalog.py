"""Picks the drafters that the options call for."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from forerun.backends.backend import Precision
from forerun.checkpoints.block_drafters import BLOCK_METHODS, find_block_drafter
from forerun.checkpoints.checkpoint import identity_of
from forerun.checkpoints.heads import HeadsCheckpoint, find_heads, is_full_medusa
from forerun.checkpoints.mtp import find_mtp
from forerun.checkpoints.repository import Repository
from forerun.core.target import Footprint, TargetModel
from forerun.errors import EngineError, ModelError, OptionError, first_line
from forerun.models.heads.catalog import can_have_own_drafter
from forerun.models.source import ModelSource
from forerun.speculation.drafter import AnyDrafter, Drafter, UserDrafter
from forerun.speculation.drafter_spec import DrafterResources, DrafterSpec
from forerun.speculation.drafters.block.spec import dflash_spec, is_pard, pard_spec
from forerun.speculation.drafters.grammar import GrammarDrafter
from forerun.speculation.drafters.heads.own_spec import assistant_spec, mtp_spec
from forerun.speculation.drafters.heads.spec import heads_spec
from forerun.speculation.drafters.known import resolve_auto, suggest_drafter
from forerun.speculation.drafters.linear.drafter import LinearDrafter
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
_BUILT_IN_NAMES |= {"medusa", "eagle", "eagle3", "mlp_speculator", "grammar", "mtp", "assistant"}
_BUILT_IN_NAMES |= {*BLOCK_METHODS, "pard", "linear"}
_NO_DRAFTER = "A drafter's options are set, but no speculative_model is."
_SPECS = {"mtp": mtp_spec, "assistant": assistant_spec}
_SPECS |= dict.fromkeys(BLOCK_METHODS, dflash_spec)
# Weights. Beside a smaller model, the linear drafter's own pass takes most of what it saves.
_WORTH_WARMING = 300_000_000

_Plan = TypeVar("_Plan")


class DrafterSelection:
    """The drafters that the options choose, checked but not yet built.

    Everything that can be refused is refused here, before any weights are read. Only the model's
    own MTP layer waits for `prepare`, since it shows in the files of weights alone.
    """

    def __init__(self, target: TargetModel) -> None:
        config = resolve_auto(target.config, target.source)
        self._target = target = replace(target, config=config)
        self._lookup = LookupDrafter(
            config.ngram_prompt_lookup_min,
            config.ngram_prompt_lookup_max,
            config.share_drafts,
            target.tokenizer,
        )
        self._is_off = config.num_speculative_tokens == 0
        self.named: DrafterSpec | None = None
        self._is_default = False  # nobody asked for `named`, so it may not stop the start
        self._extras: list[AnyDrafter] = []
        self._files: HeadsCheckpoint | Repository | None = None  # of `named`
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

    @property
    def footprint(self) -> Footprint:
        return self.named.footprint if self.named else Footprint()

    @property
    def aux_layers(self) -> tuple[int, ...]:
        return self.named.aux_layers if self.named else ()

    @property
    def identity(self) -> str:
        """A text that changes whenever the KV that the drafter computes may."""
        if not (self.named and (files := self._files)):
            return ""
        stored = ModelSource(files).checkpoint if isinstance(files, Repository) else files
        return f"{self.named.description} {identity_of(stored)}"

    def prepare(self) -> None:
        """Downloads and checks the drafter's files, and the model's if it may lie among them."""
        config, source = self._target.config, self._target.source
        if self.named:
            self.named.prepare()
        elif config.speculative_model == "[mtp]" and not self._is_off:
            self.named = self._spec_of(_mtp_of(source))
        elif self._wants_default():
            source.open()  # the model's own faults are not the drafter's
            # Whoever says how to quantize the drafter has asked for it.
            self._is_default = not config.speculative_model_quantization
            with self._stepping_aside():
                found = find_mtp(source.repository, source.checkpoint)
                self.named = self._spec_of(found) if found else None
            if not (self.named or self._is_default):
                raise OptionError(_NO_DRAFTER)

    def fit(self, plan: Callable[[Footprint], _Plan]) -> _Plan:
        """The plan for the drafter's memory. A default drafter that does not fit is left out."""
        if self._is_default and self.named:
            plan(Footprint())
            with self._stepping_aside():
                return plan(self.footprint)
        return plan(self.footprint)

    def build(self, resources: DrafterResources) -> DrafterSet:
        if self._is_off:
            return DrafterSet()
        config = self._target.config
        named: list[AnyDrafter] = []
        with self._stepping_aside():
            named += [self.named.build(resources)] if self.named else []
        is_open = self._is_default or not (named or config.speculative_model)
        if is_open and config.default_drafters and all(d.name != "assistant" for d in named):
            suggest_drafter(self._target)
        prediction, grammar = PredictionDrafter(), GrammarDrafter()
        lookup: list[AnyDrafter] = [self._lookup] if config.default_drafters else []
        planned: list[AnyDrafter] = [prediction, *lookup, *self._extras, grammar, *named]
        linear = None if named else self._linear(resources)
        planned += [linear] if linear else []
        if config.default_drafters:
            planned.append(RecyclingDrafter(config.share_drafts))
        fixed: list[AnyDrafter] = named or [prediction, *(self._extras or lookup), grammar]
        if self._is_default and named:  # it takes the place of lookup, and of nothing else
            fixed = [prediction, *(self._extras or named), grammar]
        return DrafterSet(list(dict.fromkeys(planned)), fixed, self._extras + named, linear)

    def _linear(self, resources: DrafterResources) -> LinearDrafter | None:
        """The linear drafter, for a model that has been warmed or is worth warming."""
        target, config = self._target, self._target.config
        is_planned = config.default_drafters and config.num_speculative_tokens is None
        if not is_planned or target.ranks or config.task == "embed":
            return None
        drafter = LinearDrafter(resources.runner, target.source)
        if drafter.warmed_tokens:
            return drafter
        if target.source.weight_bytes(target.backend, Precision("float16")) < 2 * _WORTH_WARMING:
            return None
        logger.info("`forerun warm` makes this model faster, and is needed only once.")
        return drafter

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
            may_apply = self._wants_default()
            if config.speculative_model_revision or (
                config.speculative_model_quantization and not may_apply
            ):
                raise OptionError(_NO_DRAFTER)
            return None
        if name == "[mtp]":
            self._check_method("mtp")
            if not can_have_own_drafter(self._target.source.outline):
                raise _no_mtp(self._target.source)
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
            raise OptionError(
                f"There is no drafter {name}; use [mtp], [ngram], [self] or [layerskip]."
            )
        repository = Repository(name, config.speculative_model_revision, config.download_dir)
        self._files = repository
        heads = find_block_drafter(repository) or find_heads(repository)
        if not heads and config.speculative_method == "mtp":  # a whole model lends its layer
            heads = _mtp_of(ModelSource(repository))
        if not heads and is_pard(repository) and config.parallel_drafting is not False:
            self._check_method("pard")
            return pard_spec(self._target, repository)
        self._check_method(heads.method if heads else "draft_model")
        return self._spec_of(heads) if heads else draft_model(self._target, repository)

    def _spec_of(self, heads: HeadsCheckpoint) -> DrafterSpec:
        self._files = heads
        return _SPECS.get(heads.method, heads_spec)(self._target, heads)

    def _wants_default(self) -> bool:
        """Whether the model's own drafter, if it has one, would be used."""
        config = self._target.config
        is_replaced = config.num_speculative_tokens and self._extras
        if self._is_off or is_replaced or not config.default_drafters or config.task == "embed":
            return False
        return can_have_own_drafter(self._target.source.outline)

    @contextmanager
    def _stepping_aside(self) -> Iterator[None]:
        """Turns any failure of a default drafter into a warning, and leaves it out."""
        try:
            yield
        except Exception as error:
            if not self._is_default or isinstance(error, EngineError):
                raise
            self.named = None
            logger.warning("The model's own drafter is left out: %s.", first_line(error))
            logger.debug("The drafter's failure:", exc_info=True)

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
        # vLLM takes draft_model for any drafter, eagle for any version of it, and mtp for Gemma's.
        family = {"eagle3": "eagle", "dflash2": "dflash", "assistant": "mtp"}.get(found)
        if given not in (None, "draft_model", found, family):
            raise OptionError(
                f"The method is given as {given!r}, but that of {config.speculative_model} is "
                f"{found!r}; correct it, or leave it out."
            )
        if config.parallel_drafting and found not in (*BLOCK_METHODS, "pard", "medusa"):
            raise OptionError(
                f"parallel_drafting is set, but {config.speculative_model} drafts one token a "
                "pass; leave it out, or use DFlash, DSpark or a model with a pard_token."
            )


def _mtp_of(source: ModelSource) -> HeadsCheckpoint:
    if found := find_mtp(source.repository, source.checkpoint, may_download=True):
        return found
    raise _no_mtp(source)


def _no_mtp(source: ModelSource) -> ModelError:
    return ModelError(
        f"{source.name} has no MTP layer that can draft; name an mtp-*.gguf file, a Gemma 4 "
        "assistant or another drafter as speculative_model, or leave out the method."
    )


def _user_drafters(drafters: object) -> list[AnyDrafter]:
    if not isinstance(drafters, list | tuple) or not all(isinstance(d, Drafter) for d in drafters):
        raise OptionError("drafters must be a list of instances of forerun.Drafter.")
    names = [str(drafter.name) for drafter in drafters]
    for name in names:
        if name in _BUILT_IN_NAMES or names.count(name) > 1:
            raise OptionError(f"Another drafter is already called {name!r}; set a different name.")
    return list(map(UserDrafter, drafters, names))
