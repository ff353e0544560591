"""Describes a drafter, and how it fits the model. Whatever does not fit was refused at load."""

from dataclasses import dataclass, field
from typing import Any

from forerun.backends.ops import Matrix
from forerun.checkpoints.block_drafters import BLOCK_METHODS
from forerun.checkpoints.chat_template import find_chat_template
from forerun.checkpoints.repository import Repository
from forerun.checkpoints.tokenizer_files import has_tokenizer
from forerun.engine.engine import Engine
from forerun.models.heads.catalog import read_heads
from forerun.models.heads.dflash import read_dflash
from forerun.models.heads.network import Heads
from forerun.models.source import ModelSource
from forerun.speculation.drafter import AnyDrafter
from forerun.speculation.drafters.block.dflash import DFlashDrafter
from forerun.speculation.drafters.block.pard import PardDrafter
from forerun.speculation.drafters.heads.base import HeadsDrafter

_BUILT_IN = {
    None: "prompt lookup and token recycling, which need no weights",
    "[ngram]": "prompt lookup, which needs no weights",
    "[self]": "the model itself, quantized",
    "[layerskip]": "the model itself, with layers skipped",
}


@dataclass
class Subject:
    """The drafter under examination, as its files describe it."""

    description: str
    is_built_in: bool = False
    fit: dict[str, str] = field(default_factory=dict)
    matrices: list[Matrix] = field(default_factory=list)  # of heads, without their tables
    other_base: str | None = None  # the model that heads name, if it is not this one
    network: Heads | None = None  # if it reads the model's states
    templates: dict[str, str] = field(default_factory=dict)  # by what to call them


def describe(engine: Engine, drafter: AnyDrafter | None) -> Subject:
    config, target = engine.config, engine.target
    name = config.speculative_model
    if isinstance(drafter, HeadsDrafter | DFlashDrafter):
        repository, subject = drafter.checkpoint.repository, _heads(engine, drafter)
    elif name is None or name in _BUILT_IN:
        has_any = name or config.default_drafters
        return Subject(_BUILT_IN[name] if has_any else "no default drafters", is_built_in=True)
    else:
        repository = Repository(name, config.speculative_model_revision, config.download_dir)
        subject = _draft_model(engine, repository)
        if isinstance(drafter, PardDrafter):
            subject.description = "a PARD model, which guesses a block of tokens in one pass"
    for label, place in (("the model's own", target.source.repository), ("its own", repository)):
        if source := find_chat_template(place, place.json("tokenizer_config.json")):
            subject.templates[f"{label} template"] = source
    return subject


def _heads(engine: Engine, drafter: HeadsDrafter[Any] | DFlashDrafter) -> Subject:
    checkpoint, network, model = drafter.checkpoint, drafter.network, engine.runner.model
    reader = read_dflash if checkpoint.method in BLOCK_METHODS else read_heads
    _, weights = reader(checkpoint, model, engine.tokenizer)
    vocabulary = f"all {model.vocab_size:,} tokens"
    if network.token_map is not None:
        vocabulary = f"{len(network.token_map):,} of the {model.vocab_size:,} tokens, through a map"
    read = "the last state"
    if network.aux_layers:
        read = "the inputs of layers " + ", ".join(map(str, network.aux_layers))
    fit = {
        "tokenizer": "the model's",
        "vocabulary": vocabulary,
        "sizes": f"every tensor fits; reads {read}, of size {model.hidden_size:,}",
        "context": _context(engine, network.max_length),
    }
    source = engine.target.source
    other_base = checkpoint.base_if_other_than(source.repository, lambda: source.fingerprint)
    layers = [matrix for matrix in weights.matrices if matrix not in weights.tables]
    return Subject(network.description, False, fit, layers, other_base, network)


def _draft_model(engine: Engine, repository: Repository) -> Subject:
    own, model = ModelSource(repository).outline, engine.runner.model
    is_checked = has_tokenizer(repository)
    fit = {
        "tokenizer": "each id means the same in both" if is_checked else "none to check",
        "vocabulary": f"{own.vocab_size:,} tokens to the model's {model.vocab_size:,}",
        "sizes": f"{len(own.layers)} layers of size {own.hidden_size:,}, to the model's "
        f"{len(model.layers)} of {model.hidden_size:,}",
        "context": _context(engine, own.max_length),
    }
    return Subject("a draft model", fit=fit)


def _context(engine: Engine, limit: int | None) -> str:
    length = engine.input_processor.max_model_len
    if limit is None or limit >= length:
        return f"all {length:,} tokens"
    return f"only {limit:,} of the {length:,} tokens; longer sequences go on without it"
