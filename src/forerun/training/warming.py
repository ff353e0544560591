"""`forerun warm`: fits a model's `StateMap` to conversations that it has with itself.

It is a ridge regression, so it needs neither gradients nor torch.
"""

import dataclasses
import logging
import os
import pickle
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import count

import numpy as np
from numpy.typing import NDArray

from forerun.config.engine import EngineConfig
from forerun.core.sequence import Sequence
from forerun.engine.engine import Engine
from forerun.engine.loader import load_engine, open_target
from forerun.engine.observers import StepObserver
from forerun.engine.request import Request
from forerun.errors import ForerunError, OptionError, RequestError
from forerun.models.runner import HiddenStates
from forerun.sampling.params import SamplingParams
from forerun.speculation.drafters.linear.drafter import LinearDrafter
from forerun.speculation.drafters.linear.state_map import USUAL_TOKENS, StateMap, map_path
from forerun.training.prompt_source import PromptSource
from forerun.utils.atomic import locked
from forerun.utils.log import logger
from forerun.utils.progress import progress_bar

_CONVERSATIONS = 16  # at once, which gives a CPU's full rate
_QUESTION_TOKENS, _ANSWER_TOKENS, _CONTEXT = 24, 128, 768
# A map is written after so many tokens, and whenever they have doubled.
_FIRST_TOKENS = 1024
# In samples, where the state and the embedding each vary by 1.
_RIDGE = 1.5
# Least squares lean toward the mean state, which favours the commonest tokens.
_SPREAD = 1.5

Floats = NDArray[np.float32]


class RidgeSums:
    """The sums that a regression from [state, embedding] to the next state needs."""

    def __init__(self) -> None:
        self.count = 0

    def add(self, inputs: Floats, outputs: Floats) -> None:
        if not self.count:
            # Sums about the first means lose nothing to cancellation.
            self._origins = inputs.mean(0), outputs.mean(0)
            size = inputs.shape[1] + 1
            self._squares = np.zeros((size, size), np.float32)
            self._products = np.zeros((size, outputs.shape[1]), np.float32)
        shifted = np.pad(inputs - self._origins[0], ((0, 0), (0, 1)), constant_values=1)
        self._squares += shifted.T @ shifted
        self._products += shifted.T @ (outputs - self._origins[1])
        self.count += len(inputs)

    def solve(self) -> StateMap:
        width = self._products.shape[1]
        means = self._squares[-1, :-1] / self.count, self._products[-1] / self.count
        variances = np.diag(self._squares)[:-1] / self.count - means[0] ** 2
        penalties = [np.full(len(part), part.sum()) for part in np.split(variances, [width])]
        system = self._squares.copy()
        system[np.diag_indices(len(variances))] += _RIDGE * np.concatenate(penalties) + 1e-6
        weights = (_SPREAD * np.linalg.solve(system, self._products)[:-1].T).astype(np.float16, "C")
        bias = self._origins[1] + means[1] - weights @ (self._origins[0] + means[0])
        return StateMap(weights, bias, self.count)


class _Samples(StepObserver):
    """Collects each generated token with the states before and after it."""

    aux_layers = ()

    def __init__(self, engine: Engine) -> None:
        self.waiting: list[tuple[Floats, int, Floats]] = []
        self._backend = engine.runner.backend
        self._embed = engine.runner.embedder()
        self._last: dict[Sequence, tuple[int, Floats]] = {}

    def on_hidden_states(self, sequence: Sequence, start: int, states: HiddenStates) -> None:
        state = np.array(self._backend.to_numpy(states.hidden[-1]), np.float32)
        index, before = self._last.get(sequence, (None, state))
        if len(states.hidden) == 1 and index == start - 1 and start >= sequence.prompt_length:
            self.waiting.append((before, sequence.tokens[start], state))
        self._last[sequence] = start + len(states.hidden) - 1, state

    def on_requests(self, requests: list[Request]) -> None:
        for request in requests:
            if request.finished:
                self._last.pop(request.choices[0].sequence, None)

    def take(self) -> tuple[Floats, Floats]:
        (before, tokens, after), self.waiting = zip(*self.waiting, strict=True), []
        embeddings = self._backend.to_numpy(self._embed(tokens))
        embeddings = embeddings / np.sqrt((embeddings**2).mean(1, keepdims=True) + 1e-12)
        return np.hstack([np.stack(before), embeddings]), np.stack(after)


def warm(config: EngineConfig, tokens: int = USUAL_TOKENS) -> int:
    """Fits the model's map to so many tokens, unless it has been. Returns how many it rests on.

    Better and better maps are written on the way, so stopping early keeps most of the gain.
    """
    if config.tensor_parallel_size > 1:
        raise OptionError(
            "The linear drafter runs on one rank alone; leave out tensor_parallel_size."
        )
    target = open_target(config)
    source = target.source
    context = min(_CONTEXT, source.outline.max_length)
    config = dataclasses.replace(
        config,
        num_speculative_tokens=0,
        disable_log_stats=True,
        max_model_len=context,
        max_num_seqs=_CONVERSATIONS,
        generation_config="vllm",
    )
    source.open()
    path = map_path(source)
    for folder in (path.parent.parent, path.parent):
        folder.mkdir(0o700, parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(path.with_suffix(".lock")))
        except BlockingIOError:
            raise ForerunError(f"Another process is warming {source.name} already.") from None
        stack.callback(path.with_suffix(".lock").unlink, missing_ok=True)
        stored = old.tokens if (old := StateMap.read(path, source)) else 0
        if stored >= tokens:
            return stored
        engine = load_engine(config, dataclasses.replace(target, config=config))
        for sums in _sums(engine, tokens, stored):
            sums.solve().write(path)
            if stored < sums.count:
                LinearDrafter(engine.runner, source)  # leaves its sketch in the cache
                stored = sys.maxsize
        return sums.count


def _sums(engine: Engine, tokens: int, stored: int) -> Iterator[RidgeSums]:
    """Yields the sums each time that they are worth solving."""
    sums, samples = RidgeSums(), _Samples(engine)
    engine.add_observer(samples)
    prompts = PromptSource([], engine.tokenizer, seed=0, most_held_out=0)
    starts = (_conversation(engine, prompts, index) for index in count())
    running: dict[Request, Iterator[Request]] = {}
    due, idle_steps = min(tokens, max(_FIRST_TOKENS, 2 * stored)), 0

    def ask(turns: Iterator[Request]) -> None:
        if request := next(turns, None):
            running[request] = turns
            engine.add(request)

    with progress_bar("Warming", tokens, logs=True) as advance:
        while sums.count < tokens:
            while len(running) < _CONVERSATIONS:
                ask(next(starts))
            before = len(samples.waiting)
            for request in engine.step():
                if request.error:
                    raise request.error
                if request.finished:
                    ask(running.pop(request))
            idle_steps = 0 if len(samples.waiting) > before else idle_steps + 1
            if idle_steps > _CONTEXT:
                raise ForerunError(f"{engine.target.source.name} writes nothing to learn from.")
            if len(samples.waiting) >= min(_FIRST_TOKENS, due - sums.count):
                advance(len(samples.waiting))
                sums.add(*samples.take())
            if sums.count >= due:
                due = min(tokens, 2 * due)
                yield sums


def _conversation(engine: Engine, prompts: PromptSource, index: int) -> Iterator[Request]:
    """The model finishes an opening as the user, and then answers it. Each request must have
    finished before the next is taken."""
    script, tokenizer, seed = prompts[index], engine.tokenizer, prompts.seed_of(index)

    def request(text: str, temperature: float, length: int) -> Request:
        ids = tokenizer.encode(text, isinstance(script.prompt, str))
        prompt = {"prompt_token_ids": ids[-engine.input_processor.max_model_len * 3 // 4 :]}
        params = SamplingParams(temperature=temperature, min_p=0.01, max_tokens=length, seed=seed)
        return engine.input_processor.request(prompt, params)

    if isinstance(script.prompt, str):
        yield request(script.prompt, 0.8, _ANSWER_TOKENS)
        return
    template, [opening] = tokenizer.chat_template, script.prompt
    question = opening["content"]
    with suppress(RequestError):  # some templates cannot leave a message open
        text = template.render([opening], add_generation_prompt=False, continue_final_message=True)
        yield (asked := request(text, 1.0, _QUESTION_TOKENS))
        question += asked.output().outputs[0].text
    yield request(template.render([{**opening, "content": question}]), 0.7, _ANSWER_TOKENS)


def main() -> None:
    """The process that an `IdleWarmer` starts. It ends when its input does."""
    config = pickle.load(sys.stdin.buffer)
    threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
    logger.setLevel(logging.ERROR)
    try:
        warm(config)
    except (ForerunError, OSError) as error:
        sys.exit(str(error))
