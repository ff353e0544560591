"""Finds out why a drafter seldom agrees with the model. Each suspected fault is undone in turn,
and is the cause if agreement then rises by more than chance can explain."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.backends.ops import Matrix
from forerun.backends.sampling import PLAIN_GREEDY
from forerun.doctor.findings import Agreement, Cause, CauseName
from forerun.doctor.fit import Subject
from forerun.doctor.probe import EngineProbe, Transcript
from forerun.doctor.replay import replay
from forerun.doctor.templates import other_templates
from forerun.errors import ForerunError
from forerun.models.heads.dflash import DFlash
from forerun.models.runner import HiddenStates
from forerun.prompt_files import PromptRecord
from forerun.speculation.drafters.autoregressive import AnyAutoregressiveDrafter

# Shares of right first guesses. Under the first a drafter is broken, whatever the cause. Between
# the two it is broken only if another choice of states or of its map does far better.
_POOR_AGREEMENT = 0.2
_GOOD_AGREEMENT = 0.6
# With fewer guesses than this, poor agreement may be bad luck.
_LEAST_SAMPLES = 16
_LEAST_CURED = 0.25
_DEVIATIONS = 3.0
_TEMPLATE_PROMPTS = 3
_TEMPLATE_TOKENS = 20
# A corner of a matrix is enough to tell noise from structure, and takes no time.
_CORNER = 512


class _Pick(NamedTuple):
    """A drafter's first choice for tokens[place]."""

    tokens: list[int]
    place: int
    token: int


class _Rate(NamedTuple):
    """The share of first guesses that were right."""

    share: float
    samples: int

    def cures(self, other: "_Rate") -> bool:
        variance = sum(r.share * (1 - r.share) / max(1, r.samples) for r in (self, other))
        margin = max(other.share / 2, _DEVIATIONS * math.sqrt(variance))
        return self.share >= _LEAST_CURED and self.share - other.share > margin


class _Remedy(NamedTuple):
    """Agreement before and after one suspected fault is undone."""

    before: _Rate
    after: _Rate
    name: CauseName
    explanation: str  # with {} for the gain


def _best_cure(remedies: Iterable[_Remedy]) -> Cause | None:
    cures = [remedy for remedy in remedies if remedy.after.cures(remedy.before)]
    if not cures:
        return None
    best = max(cures, key=lambda remedy: remedy.after.share)
    gain = f"agreement rises from {best.before.share:.0%} to {best.after.share:.0%}"
    return Cause(best.name, best.explanation.format(gain))


def _rate(picks: list[_Pick], offset: int = 0, remap: Callable[[int], int] = int) -> _Rate:
    hits = [
        remap(token) == tokens[place + offset]
        for tokens, place, token in picks
        if place + offset < len(tokens)
    ]
    return _Rate(sum(hits) / max(1, len(hits)), len(hits))


class Diagnosis:
    """The search for the cause of one drafter's poor agreement."""

    def __init__(
        self,
        probe: EngineProbe,
        drafter: AnyAutoregressiveDrafter,
        subject: Subject,
        transcripts: list[Transcript],
        records: list[PromptRecord],
    ) -> None:
        self._probe = probe
        self._drafter = drafter
        self._network = subject.network
        self._subject = subject
        self._transcripts = transcripts
        self._records = records

    def find_cause(self, agreement: list[Agreement]) -> Cause | None:
        """The fault, or None if there is none."""
        found = _Rate(agreement[0].top_1, agreement[0].samples)
        if found.samples < _LEAST_SAMPLES:
            return None
        network, is_poor = self._network, any(a.top_1 < _GOOD_AGREEMENT for a in agreement[1:2])
        remedies = (
            [self._other_first_guess(network)] if is_poor and isinstance(network, DFlash) else []
        )
        if cause := _best_cure(remedies):
            return cause
        if found.share >= _GOOD_AGREEMENT:
            return None
        if found.share >= _POOR_AGREEMENT:
            return _best_cure(self._other_states_and_maps(found))
        own = self._subject.matrices
        if own and all(map(is_noise, own)):
            return Cause(
                "untrained",
                "The drafter is untrained: each of its layers is zero or random noise, as before "
                "training. Check that the trained weights were saved, and not a fresh copy.",
            )
        named = self._subject.other_base
        # Shifts come last: heads that are out of their depth tend to pass the model's own guess
        # through, which also looks like one.
        return (
            _best_cure(self._other_states_and_maps(found))
            or _best_cure(self._other_templates(found))
            or _best_cure(self._shifts())
            or Cause(
                "other_weights",
                f"It was made for other weights{f' ({named})' if named else ''}, or trained too "
                f"little: {found.share:.0%} of its first guesses are right, and no other fault "
                "explains that. Use a drafter that was made for exactly this model.",
            )
        )

    def _picks(
        self,
        transcripts: list[Transcript],
        change: Callable[[HiddenStates], HiddenStates] = lambda states: states,
        depth: int = 0,
    ) -> list[_Pick]:
        engine, picks = self._probe.engine, []
        for transcript in transcripts:
            changed = transcript._replace(states=change(transcript.states))
            for guess in replay(engine, self._drafter, changed, depth + 1):
                best = engine.target.backend.sample(guess.logits, PLAIN_GREEDY)
                if best and guess.depth == depth:
                    picks.append(_Pick(transcript.tokens, guess.place, best[0][0]))
        return picks

    def _other_states_and_maps(self, found: _Rate) -> Iterator[_Remedy]:
        network = self._network
        if network and not network.aux_layers:
            yield _Remedy(
                found,
                _rate(
                    self._picks(
                        self._transcripts,
                        lambda old: HiddenStates(old.aux_hidden_states[-1], old.aux_hidden_states),
                    )
                ),
                "before_final_norm",
                "The heads were trained on states before the final norm: {} when they read "
                "those. Train them again on the states that the LM head reads.",
            )
        yield from self._other_layers(found)
        if network and network.token_map is not None:
            picks = self._picks(self._transcripts)
            for way, ids in _other_maps(network.token_map).items():
                remap = dict(zip(network.token_map.tolist(), ids.tolist(), strict=True))
                yield _Remedy(
                    found,
                    _rate(picks, remap=remap.__getitem__),
                    "vocabulary_map",
                    f"The vocabulary map does not match the heads' logits: {{}} when it is {way}. "
                    "Write the map again: token_map holds ids, and d2t each id less its index.",
                )

    def _other_layers(self, found: _Rate) -> Iterator[_Remedy]:
        """Some configs name layers by their outputs, and others by their inputs."""
        layers = self._network.aux_layers if self._network else ()
        last = len(self._probe.engine.runner.model.layers)
        for step, way in ((1, "later"), (-1, "earlier")):
            if layers and layers[0] + step >= 0 and layers[-1] + step <= last:
                moved = self._probe.with_layers(self._transcripts, [at + step for at in layers])
                yield _Remedy(
                    found,
                    _rate(self._picks(moved)),
                    "other_layers",
                    f"It reads the wrong layers: {{}} when each is one {way}. Add {step} to each "
                    "layer id in its config.",
                )

    def _shifts(self) -> Iterator[_Remedy]:
        if not self._network or isinstance(self._network, DFlash):
            return
        # A first head that is blind to its token can echo the model's guess, so try the second.
        depth = int(not self._network.reads_tokens and self._network.depth != 1)
        picks = self._picks(self._transcripts, depth=depth)
        shifted = (
            "The heads are shifted by one position: {{}} when {}. Train them again, so that the "
            "first guess from the state at token t is token t + 2."
        )
        for step, way in ((1, "later"), (-1, "earlier")):
            explanation = shifted.format(f"each guess is taken for the token one {way}")
            yield _Remedy(_rate(picks), _rate(picks, offset=step), "shifted", explanation)
            moved = self._picks(self._transcripts, _moved_by(step), depth)
            explanation = shifted.format(f"they read the state of the token one {way}")
            yield _Remedy(_rate(picks), _rate(moved), "shifted", explanation)

    def _other_first_guess(self, network: DFlash) -> _Remedy:
        """A block's rows guess their own tokens or the next ones, and only a setting says which.
        The first guess may be right either way, so this looks at the second."""
        before, given = _rate(self._picks(self._transcripts, depth=1)), network.first_guess
        network.first_guess = 1 - given
        try:
            after = _rate(self._picks(self._transcripts, depth=1))
        finally:
            network.first_guess = given
        return _Remedy(
            before,
            after,
            "shifted",
            "The block is shifted by one position: at the second, {} with sample_from_anchor set "
            f"to {'true' if given else 'false'}. Set that in its config.",
        )

    def _other_templates(self, found: _Rate) -> Iterator[_Remedy]:
        template = self._probe.engine.tokenizer.chat_template
        in_use = template.source
        try:
            for label, source in other_templates(self._subject, in_use).items():
                template.source = source
                picks = []
                try:
                    for record in self._records[:_TEMPLATE_PROMPTS]:
                        picks += self._picks([self._probe.run(record, _TEMPLATE_TOKENS)])
                except ForerunError:  # these prompts cannot be written that way
                    continue
                yield _Remedy(
                    found,
                    _rate(picks),
                    "chat_template",
                    f"It was trained with another chat template: {{}} with {label}. Write the "
                    "prompts that way (see --chat-template), or train it with the one in use.",
                )
        finally:
            template.source = in_use


def is_noise(matrix: Matrix) -> bool:
    """Whether a matrix looks untrained. Independent random values have no singular value above
    deviation * (sqrt(m) + sqrt(n)), give or take a few per cent; training soon exceeds that."""
    corner = np.asarray(matrix.read()[:_CORNER, :_CORNER], np.float32)
    if not np.isfinite(corner).all():
        return True
    edge = corner.std() * sum(map(math.sqrt, corner.shape))
    return bool(np.linalg.norm(corner - corner.mean(), 2) <= 1.1 * edge)


def _moved_by(step: int) -> Callable[[HiddenStates], HiddenStates]:
    def move(states: HiddenStates) -> HiddenStates:
        count = len(states.hidden)
        return states.pick(np.clip(np.arange(count) + step, 0, count - 1).tolist())

    return move


def _other_maps(ids: NDArray[np.int64]) -> dict[str, NDArray[np.int64]]:
    index = np.arange(len(ids))
    return {
        "left out": index,
        "sorted": np.sort(ids),
        "inverted": np.argsort(ids),
        "read with each entry's index added": ids + index,
        "read with each entry's index taken off": ids - index,
    }
