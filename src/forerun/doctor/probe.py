"""Runs prompts through the real engine: times them, and keeps the model's states for replay."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from forerun.bench.timing import Timing, time_batch
from forerun.core.sequence import Sequence
from forerun.doctor.findings import Speed
from forerun.engine.engine import Engine
from forerun.engine.observers import StepObserver
from forerun.models.runner import HiddenStates, Runner
from forerun.prompt_files import PromptRecord
from forerun.sampling.sampler import SamplingRules

# Plain steps hardly vary, so a few say what a whole answer would take.
_PLAIN_STEPS = 5


class Transcript(NamedTuple):
    """One answered prompt, with the model's hidden states."""

    tokens: list[int]  # the prompt and its greedy answer
    prompt_length: int
    rules: SamplingRules
    states: HiddenStates  # of all tokens but the last; the last aux state is the final norm's input


@dataclass
class Stopwatch:
    """Sums of decoding times, with drafts and without."""

    speedups: list[float] = field(default_factory=list)  # by prompt
    tokens: int = 0
    accepted: int = 0
    seconds: float = 0.0
    plain_seconds: float = 0.0  # that the same tokens would take

    def add(self, plain: Timing, drafted: Timing) -> None:
        if not (plain.decode_tokens and drafted.decode_tokens):
            return
        plain_seconds = drafted.decode_tokens * plain.decode_seconds / plain.decode_tokens
        self.speedups.append(plain_seconds / drafted.decode_seconds)
        self.tokens += drafted.decode_tokens
        self.accepted += drafted.outputs[0].outputs[0].spec_decode_metrics.num_accepted_draft_tokens
        self.seconds += drafted.decode_seconds
        self.plain_seconds += plain_seconds

    def speed(self, drafters: list[str]) -> Speed:
        return Speed(
            drafters,
            len(self.speedups),
            self.tokens,
            plain_tokens_per_s=self.tokens / self.plain_seconds,
            tokens_per_s=self.tokens / self.seconds,
            speedup=self.plain_seconds / self.seconds,
            speedup_range=(min(self.speedups), max(self.speedups)),
            tokens_per_step=self.tokens / max(1, self.tokens - self.accepted),
        )


class EngineProbe(StepObserver):
    """Makes transcripts. It resets the engine for each, so that must serve nobody else."""

    def __init__(self, engine: Engine, aux_layers: tuple[int, ...]) -> None:
        self.engine = engine
        self._rows: dict[int, list[Any]] = {}  # by index: the last state, then the aux states
        self.aux_layers = (*aux_layers, len(engine.runner.model.layers))
        engine.add_observer(self)

    def run(self, record: PromptRecord, length: int, watch: Stopwatch | None = None) -> Transcript:
        """Answers a prompt greedily, and leaves its KV in the prefix cache."""
        self.engine.reset()
        self._rows.clear()
        if watch:
            off = {"num_speculative_tokens": 0, "ignore_eos": True}
            plain, _ = self._time(record, _PLAIN_STEPS + 1, **off)
        drafted, rules = self._time(record, length)
        if watch:
            watch.add(plain, drafted)
        prompt = drafted.outputs[0].prompt_token_ids
        tokens = [*prompt, *drafted.outputs[0].outputs[0].token_ids]
        parts = zip(*(self._rows[at] for at in range(len(tokens) - 1)), strict=True)
        hidden, *aux_hidden_states = map(self.engine.target.backend.stack, parts)
        return Transcript(tokens, len(prompt), rules, HiddenStates(hidden, aux_hidden_states))

    def with_layers(self, transcripts: list[Transcript], layers: list[int]) -> list[Transcript]:
        """The transcripts with the inputs of these layers as their aux states."""
        own = self.engine.runner
        runner = Runner(own.backend, own.model, own.weights, own.cache, aux_layers=layers)
        changed = []
        for transcript in transcripts:
            tokens = transcript.tokens[:-1]
            states = runner.forward([self.engine.scratch(len(tokens)).extend(tokens)])
            changed.append(transcript._replace(states=states))
        return changed

    def on_hidden_states(self, sequence: Sequence, start: int, states: HiddenStates) -> None:
        for index, parts in enumerate(
            zip(states.hidden, *states.aux_hidden_states, strict=True), start
        ):
            self._rows[index] = list(parts)

    def _time(
        self, record: PromptRecord, length: int, **options: Any
    ) -> tuple[Timing, SamplingRules]:
        params = {"temperature": 0.0, "max_tokens": length, **options}
        request = record.request(self.engine.input_processor, params)
        return time_batch(self.engine, [request]), request.choices[0].sequence.sampler.rules
