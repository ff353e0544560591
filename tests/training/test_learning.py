"""What the trained heads do in the engine."""

import json
import logging
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from forerun import LLM, ForerunError
from forerun.checkpoints.heads import find_heads
from forerun.checkpoints.repository import Repository
from forerun.config.engine import EngineConfig
from forerun.engine.loader import open_target
from forerun.training.features import TrainingSample
from forerun.training.student import Student
from forerun.training.training_batch import TrainingBatch
from support.drafts import first_rate, watch_logits
from support.heads import Eagle, Eagle3, Language, Medusa, Mlp
from support.models import load_oracle, write_tokenizer
from support.runs import answer, drafted, essence, greedy, plain
from support.training import train

each_method = pytest.mark.parametrize("method", ["eagle3", "medusa", "mlp"])
CPU = torch.device("cpu")
DEPTH = 3
UNQUANTIZED = {"speculative_model_quantization": "none"}


def accepted(language, drafter, temperature=0):
    """The share of first draft tokens, and draft tokens a step, on text that training never saw."""
    llm = drafted(language.path, drafter, DEPTH)
    chats = [[{"role": "user", "content": text}] for text in ("Hi", "Name a fox.", "1 + 1", "So?")]
    params = [greedy(max_tokens=64, temperature=temperature, seed=seed) for seed in range(4)]
    answers = [output.outputs[0] for output in llm.chat(chats, params)]
    lengths = [completion.spec_decode_metrics.mean_acceptance_length - 1 for completion in answers]
    return sum(map(first_rate, answers)) / 4, sum(lengths) / 4


@each_method
def test_each_method_learns(method, language, trained, tmp_path):
    """Sampled text needs the whole distribution, which the heads' starting fit does not give."""
    assert accepted(language, trained(method))[0] > 0.5
    untaught = train(language.path, tmp_path, method=method, steps=1)
    _, at_the_start = accepted(language, untaught, temperature=1)
    _, length = accepted(language, trained(method), temperature=1)
    assert length > at_the_start + 0.1
    prompt, params = language.prompt(12), greedy(temperature=0.7, seed=1, logprobs=1)
    completion = answer(drafted(language.path, trained(method), DEPTH), prompt, params)
    assert essence(completion) == essence(answer(plain(language.path), prompt, params))
    assert completion.spec_decode_metrics.num_accepted_draft_tokens > 0


@each_method
def test_agreement_in_training_equals_agreement_in_the_engine(method, language, trained):
    """Here the states come from transformers."""
    llm = drafted(language.path, trained(method), DEPTH, **UNQUANTIZED)
    served = watch_logits(llm)
    prompt = language.prompt(12)["prompt_token_ids"]
    completion = answer(llm, {"prompt_token_ids": prompt}, greedy(max_tokens=64))
    tokens = prompt + completion.token_ids

    target = open_target(EngineConfig(language.path))
    student = Student(find_heads(Repository(trained(method))), target, CPU)
    last, streams = language.states(torch.tensor([tokens[:-1]]))
    states = torch.stack([last, *(streams[tap] for tap in student.network.aux_layers)], 2)[0]
    transcript = TrainingSample(torch.tensor(tokens), states, 0, len(prompt))
    hits = student.hits(TrainingBatch([transcript], CPU))
    supplied, root = [False], 0
    while root + DEPTH < len(hits[0]):
        length = sum(int(right[root]) for right in hits)
        supplied += [True] * length + [False]
        root += length + 1
    assert supplied == [bool(name) for name in completion.token_drafters[: len(supplied)]]
    assert 0 < hits[DEPTH - 1].sum() < len(hits[DEPTH - 1])

    # As the second text of a batch, and with fewer roots at each depth, as a step has them.
    batch = TrainingBatch([transcript._replace(tokens=transcript.tokens.flip(0)), transcript], CPU)
    is_second = batch.rows >= len(states)
    roots = [batch.roots(is_second & (batch.rows % 5 >= d), d) for d in range(DEPTH)]
    columns, compared = torch.arange(len(student.token_ids)), set()
    for depth, logits in enumerate(student.logits(batch, roots, columns)):
        for position, own in zip(batch.positions[roots[depth]].tolist(), logits, strict=True):
            key = tuple(tokens[: position + 1]), tuple(tokens[position + 1 :][:depth])
            if key in served:
                assert own.detach().numpy() == pytest.approx(served[key], abs=2e-3)
                compared.add(depth)
    assert compared == set(range(DEPTH))


@pytest.mark.gpu
@each_method
def test_training_in_bfloat16_on_the_torch_backend(method, language, trained, tmp_path):
    """That backend takes a GPU if there is one."""
    folder = train(language.path, tmp_path, method=method, backend="torch", dtype="bfloat16")
    assert accepted(language, folder)[1] > 0.7 * accepted(language, trained(method))[1] > 0.5


@pytest.mark.parametrize("method", ["eagle3", "medusa"])
def test_a_reduced_vocabulary(method, language, trained, tmp_path):
    folder = train(language.path, tmp_path, method=method, draft_vocab_size=130)
    tensors = load_file(tmp_path / "model.safetensors")
    assert len(tensors["lm_head.weight" if method == "eagle3" else "lm_heads.0.weight"]) == 130
    _, with_all = accepted(language, trained(method))
    assert accepted(language, folder)[1] > 0.6 * with_all


@pytest.mark.parametrize(
    ("kind", "layout"),
    [(Eagle3, "original"), (Eagle, "original"), (Medusa, "cut-out"), (Mlp, "speculator.")],
)
def test_init_adapts_published_heads(kind, layout, language, fitted, tmp_path):
    """The fine-tune has other MLPs, so that the heads guess less well."""
    tuned = Language(tmp_path / "tuned")
    torch.manual_seed(3)
    for layer in tuned.model.model.layers:
        layer.mlp.down_proj.weight.add_(0.3 * torch.randn_like(layer.mlp.down_proj.weight))
    tuned.model.save_pretrained(tuned.path)
    published = fitted(kind).save(tmp_path / "published", layout)
    adapted = train(tuned.path, tmp_path / "adapted", init=published)
    before, after = (accepted(tuned, heads, temperature=1)[1] for heads in (published, adapted))
    assert after > 1.05 * before
    if kind is Eagle3:
        assert "speculators layout" in Path(adapted, "README.md").read_text()


def test_the_output_names_its_model_and_results(language, trained):
    folder = Path(trained("eagle3"))
    assert {path.name for path in folder.iterdir()} == {
        "README.md",
        "config.json",
        "model.safetensors",
    }
    config = json.loads((folder / "config.json").read_text())
    assert config["speculators_model_type"] == "eagle3"
    assert config["norm_before_residual"] is True
    card = (folder / "README.md").read_text()
    assert config["forerun"]["base_fingerprint"] in card
    assert "tokens a step" in card
    alone = LLM(folder, num_speculative_tokens=2)
    assert first_rate(answer(alone, language.prompt(12), greedy())) > 0.5


def test_loading_checks_the_fingerprint(language, trained, tmp_path, caplog):
    model = load_oracle(language.path)
    model.save_pretrained(tmp_path / "renamed", max_shard_size="100KB")
    write_tokenizer(tmp_path / "renamed")
    with caplog.at_level(logging.WARNING):
        drafted(tmp_path / "renamed", trained("eagle3"), 2)
    assert not caplog.text

    namesake = tmp_path / Path(language.path).name
    for layer in model.model.layers:
        layer.self_attn.v_proj.weight.data *= 1.02
    model.save_pretrained(namesake)
    write_tokenizer(namesake)
    drafted(namesake, trained("eagle3"), 2)
    assert "were made for other weights" in caplog.text


def test_a_later_format_is_refused(language, tmp_path):
    (tmp_path / "config.json").write_text('{"forerun": {"format_version": 2}}')
    with pytest.raises(ForerunError, match=r"format version 2.*upgrade"):
        drafted(language.path, tmp_path, 2)
