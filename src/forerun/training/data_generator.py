"""Generates training data: the engine answers prompts, and their hidden states are kept."""

import dataclasses
from collections.abc import Generator, Iterator
from itertools import takewhile
from operator import eq
from typing import Any

import torch

from forerun.backends.backend import Rows
from forerun.cache.hidden_states import HiddenStateStore
from forerun.config.engine import EngineConfig
from forerun.core.sequence import Sequence
from forerun.engine.engine import Engine
from forerun.engine.loader import load_engine
from forerun.engine.observers import StepObserver
from forerun.engine.request import Request
from forerun.models.model import streams_of
from forerun.models.runner import HiddenStates
from forerun.sampling.params import SamplingParams
from forerun.training.features import TrainingSample
from forerun.training.prompt_source import PromptSource, Script

_QUESTION = {"temperature": 1.0, "min_p": 0.01, "max_tokens": 96}
_ANSWER = {"temperature": 0.7, "min_p": 0.01, "max_tokens": 160}
# Held-out answers are greedy, so that each token is the one that a draft has to match.
_GREEDY_ANSWER = _ANSWER | {"temperature": 0.0}

# Yields each request of a conversation, and goes on when that has finished.
_Turns = Generator[Request, None, None]


class _Recorder(StepObserver):
    """Collects each sequence's hidden states. The store supplies those of a cached prefix."""

    def __init__(self, engine: Engine, aux_layers: tuple[int, ...]) -> None:
        self.aux_layers = aux_layers
        self._backend = engine.runner.backend
        cache, width = engine.cache, engine.runner.model.hidden_size
        blocks = max(cache.blocks, -(-engine.input_processor.max_model_len // cache.block_size))
        self._streams = streams_of(engine.runner.model)
        parts = 1 + len(aux_layers) * self._streams
        self._store = HiddenStateStore(self._backend, cache, blocks, parts, width)
        self._pieces: dict[Sequence, list[Rows]] = {}
        self._lengths: dict[Sequence, int] = {}

    def on_hidden_states(self, sequence: Sequence, start: int, states: HiddenStates) -> None:
        by_stream = (aux.reshape(len(aux), self._streams, -1) for aux in states.aux_hidden_states)
        streams = (stream for aux in by_stream for stream in aux.swapaxes(0, 1))
        self._store.write(sequence, start, [states.hidden, *streams])
        # After a preemption it may resume before or beyond what has been collected.
        first = start if self._lengths.get(sequence) == start else 0
        end = self._lengths[sequence] = start + len(states.hidden)
        copy = self._backend.concatenate([self._store.read(sequence, first, end - first)])
        if first:
            self._pieces[sequence].append(copy)
        else:
            self._pieces[sequence] = [copy]

    def take(self, sequence: Sequence) -> torch.Tensor:
        """Removes and returns the states of all its tokens but the last: [tokens, parts, width]."""
        del self._lengths[sequence]
        return torch.as_tensor(self._backend.concatenate(self._pieces.pop(sequence))).cpu()


class DataGenerator:
    """Runs many conversations at once on one engine, and yields a `TrainingSample` for each.

    A conversation comes out the same in any batch, since the engine's tokens do.
    """

    def __init__(
        self, config: EngineConfig, aux_layers: tuple[int, ...], scripts: PromptSource
    ) -> None:
        off: dict[str, Any] = {"num_speculative_tokens": 0, "disable_log_stats": True}
        self._engine = engine = load_engine(dataclasses.replace(config, **off))
        self._recorder = _Recorder(engine, aux_layers)
        engine.add_observer(self._recorder)
        self._scripts = scripts
        self._tokenizer = engine.tokenizer
        self._opening = self._template_opening()
        self._running: dict[Request, tuple[int, _Turns]] = {}

    def __len__(self) -> int:
        """The number of conversations in progress."""
        return len(self._running)

    def start(self, index: int) -> None:
        turns = self._turns(self._scripts[index], index)
        self._ask(next(turns), index, turns)

    def step(self) -> Iterator[tuple[int, TrainingSample]]:
        """Runs one engine step, and yields the conversations that end, with their indices."""
        for request in self._engine.step():
            if request.error:
                raise request.error
            if request.finished:
                index, turns = self._running.pop(request)
                sample = self._sample(request)
                if following := next(turns, None):
                    self._ask(following, index, turns)
                else:
                    yield index, sample

    def cut_short(self) -> Iterator[tuple[int, TrainingSample]]:
        """Yields the conversations in progress as far as they have got, where that is of use."""
        for request, (index, _) in self._running.items():
            sequence = request.choices[0].sequence
            can_measure = request.params.temperature == 0
            if sequence.is_decoding and (can_measure or index not in self._scripts.held_out):
                yield index, self._sample(request)

    def _ask(self, request: Request, index: int, turns: _Turns) -> None:
        self._running[request] = index, turns
        self._engine.add(request)

    def _turns(self, script: Script, index: int) -> _Turns:
        seed = self._scripts.seed_of(index)
        answer = _GREEDY_ANSWER if index in self._scripts.held_out else _ANSWER
        if isinstance(script.prompt, str):
            yield self._request(self._tokenizer.encode(script.prompt), answer, seed)
            return
        messages = list(script.prompt)
        if script.is_unfinished:
            unfinished = {"add_generation_prompt": False, "continue_final_message": True}
            yield (request := self._request(self._render(messages, **unfinished), _QUESTION, seed))
            question = messages.pop()["content"].rstrip() + _text_of(request)
            messages.append({"role": "user", "content": question})
        prompt = self._render(messages, variables={"tools": script.tools})
        yield (request := self._request(prompt, answer, seed + 1))
        if script.follow_up:
            messages.append({"role": "assistant", "content": _text_of(request)})
            messages.append({"role": "user", "content": script.follow_up})
            yield self._request(self._render(messages), answer, seed + 2)

    def _render(self, messages: Any, **options: Any) -> list[int]:
        text = self._tokenizer.chat_template.render(messages, **options)
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _request(self, tokens: list[int], options: dict[str, Any], seed: int) -> Request:
        input_processor = self._engine.input_processor
        # A long prompt loses its middle: both ends hold marks of the chat template.
        end = max(1, input_processor.max_model_len * 3 // 8)
        if len(tokens) > 2 * end:
            tokens = tokens[:end] + tokens[-end:]
        return input_processor.request(
            {"prompt_token_ids": tokens}, SamplingParams(**options, seed=seed)
        )

    def _sample(self, request: Request) -> TrainingSample:
        sequence = request.choices[0].sequence
        start = _shared_length(self._opening, sequence.tokens)
        states = self._recorder.take(sequence)
        return TrainingSample(torch.tensor(sequence.tokens), states, start, sequence.prompt_length)

    def _template_opening(self) -> list[int]:
        if self._tokenizer.chat_template.source is None:
            return []
        one, other = [self._render([{"role": "user", "content": text}]) for text in "ab"]
        return one[: _shared_length(one, other)]


def _shared_length(one: list[int], other: list[int]) -> int:
    return sum(takewhile(bool, map(eq, one, other)))


def _text_of(request: Request) -> str:
    return request.output().outputs[0].text
