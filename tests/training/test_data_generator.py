"""The states that training learns from are those of the target."""

import torch

from forerun.checkpoints.repository import Repository
from forerun.checkpoints.tokenizer import Tokenizer
from forerun.config.engine import EngineConfig
from forerun.training.data_generator import DataGenerator
from forerun.training.prompt_source import PromptSource
from support.drafts import engine_of
from support.hybrid import register_hybrid, write_hybrid
from support.runs import plain


def test_conversations_with_a_recurrent_target_have_the_states_of_one_pass(tmp_path, monkeypatch):
    register_hybrid(monkeypatch)
    model = write_hybrid(tmp_path)
    scripts = PromptSource([], Tokenizer(Repository(model)), seed=0, most_held_out=1)
    generator, samples = DataGenerator(EngineConfig(model), (1,), scripts), []
    for index in range(4):
        generator.start(index)
    while len(generator):
        samples += [sample for _, sample in generator.step()]
    assert len(samples) == 4 and generator._engine.stats().tokens.cached_prompt > 0

    engine = engine_of(plain(model))
    for sample in samples:
        tokens = sample.tokens[:-1].tolist()
        expected = engine.runner.forward([engine.scratch(len(tokens)).extend(tokens)]).hidden
        assert torch.equal(sample.states[:, 0], torch.as_tensor(expected))
