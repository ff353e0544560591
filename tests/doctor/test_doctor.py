"""Heads are fitted to a tiny model, broken in each known way, and shown to the command."""

import json
import shlex

import pytest
import torch
from safetensors.torch import load_file, save_file

from forerun.backends.native.backend import NativeBackend
from forerun.cli.main import main
from forerun.speculation.drafters.heads.parallel import ParallelDrafter
from support import blocks
from support.architectures import edit_json
from support.drafts import first_rate
from support.heads import HEADS, HIDDEN, Eagle, Eagle3, Language, Medusa, Mlp, fit
from support.models import write_llama
from support.mtp import AssistantOracle, MtpOracle
from support.runs import answer, drafted, greedy, plain, random_prompt, shared_path

PROMPTS = ["Why is the sky blue?", "Name a red fruit.", "How far is the moon?", "Write a poem."]


@pytest.fixture
def doctor(capsys, tmp_path, monkeypatch):
    """Returns the exit code, and the report as data or as text."""
    monkeypatch.setattr(NativeBackend, "bandwidth", lambda self: 2e10)  # a gigabyte each time
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in PROMPTS))

    def run(model, *flags, drafters=(), as_json=True):
        named = [word for drafter in drafters for word in ("--speculative-model", str(drafter))]
        own = ["--prompts", str(prompts), "--seconds", "600", *["--json"] * as_json]
        code = main(["doctor", model, *named, *own, *flags])
        out = capsys.readouterr().out
        return code, json.loads(out) if as_json and out else out

    return run


def entry(report, drafter, length=None):
    return next(
        own
        for own in report["drafters"]
        if (own["name"], own["draft_length"]) == (str(drafter), length)
    )


@pytest.fixture
def cause_of(doctor, language):
    def find(heads, *flags):
        code, report = doctor(language.path, *flags, drafters=[heads])
        own = entry(report, heads)
        assert (code, own["status"]) == (1, "broken")
        assert heads not in report["command"]
        return own["cause"]["name"]

    return find


@pytest.mark.parametrize("kind", [Medusa, Eagle, Eagle3, Mlp])
def test_good_heads(kind, doctor, language, fitted, tmp_path):
    heads = fitted(kind).save(tmp_path / "heads")
    code, report = doctor(language.path, drafters=[heads])
    own = entry(report, heads)
    assert (code, own["cause"]) == (0, None)
    assert set(own["fit"]) == {"tokenizer", "vocabulary", "sizes", "context"}
    assert len(own["agreement"]) == (HEADS if kind in (Medusa, Mlp) else 4)
    first = own["agreement"][0]
    assert first["samples"] == len(PROMPTS) * 47
    assert first["top_5"] >= first["top_1"] > 0.6
    assert first["typical_acceptance_sampler"] >= first["exact"] > 0.5
    assert first["rejection_sampler"] == pytest.approx(first["exact"], abs=0.1)

    llm = drafted(language.path, heads, 1)
    chats = [[{"role": "user", "content": text}] for text in PROMPTS]
    served = [first_rate(o.outputs[0]) for o in llm.chat(chats, greedy(max_tokens=48))]
    assert first["top_1"] == pytest.approx(sum(served) / len(served), abs=0.1)


def test_medusa_s_agreement_is_what_torch_counts(doctor, language, fitted, tmp_path):
    heads = fitted(Medusa).save(tmp_path / "heads")
    flags = "--speculative-model-quantization", "none"
    agreement = entry(doctor(language.path, *flags, drafters=[heads])[1], heads)["agreement"]

    chats = [[{"role": "user", "content": text}] for text in PROMPTS]
    ranks = [[] for _ in range(HEADS)]
    for output in drafted(language.path, None, 0).chat(chats, greedy(max_tokens=48)):
        tokens = torch.tensor([[*output.prompt_token_ids, *output.outputs[0].token_ids]])
        logits = fitted(Medusa)(language.states(tokens)[0])[0]
        for head in range(HEADS):
            for t in range(len(output.prompt_token_ids) - 1, tokens.shape[1] - 2 - head):
                row = logits[t, head]
                ranks[head].append(int((row > row[tokens[0, t + 2 + head]]).sum()))
    for row, own in zip(agreement, ranks, strict=True):
        assert row["samples"] == len(own)
        assert row["top_1"] == pytest.approx(sum(rank < 1 for rank in own) / len(own), abs=0.005)
        assert row["top_5"] == pytest.approx(sum(rank < 5 for rank in own) / len(own), abs=0.005)


@pytest.mark.parametrize("kind", [Medusa, Eagle, Eagle3, Mlp])
def test_heads_at_their_initial_values(kind, cause_of, language, tmp_path):
    """Medusa's are zero, and so guess the token that the model has just given."""
    assert cause_of(kind(language).save(tmp_path / "heads")) == "untrained"


def test_random_medusa_heads(cause_of, language, tmp_path):
    heads = Medusa(language)
    for block in heads.blocks:
        torch.nn.init.normal_(block.weight, std=0.5)
    assert cause_of(heads.save(tmp_path / "heads", "original")) == "untrained"


@pytest.mark.parametrize("kind", [Medusa, Eagle])
@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ({"late": 1}, "shifted"),
        ({"late": -1}, "shifted"),
        ({"before_norm": True}, "before_final_norm"),
        ({"raw": True}, "chat_template"),
    ],
    ids=["late", "early", "before the norm", "no template"],
)
def test_mistakes_in_training(kind, mistake, cause, cause_of, fitted, tmp_path):
    assert cause_of(fitted(kind, **mistake).save(tmp_path / "heads")) == cause


def test_a_wrong_template_on_the_command_line(cause_of, fitted, tmp_path):
    template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    heads = fitted(Medusa).save(tmp_path / "heads")
    assert cause_of(heads, "--chat-template", template) == "chat_template"


@pytest.mark.parametrize(
    ("kind", "layout"), [(Medusa, "original"), (Medusa, "tgi-v2"), (Eagle, "original")]
)
def test_heads_for_other_weights(kind, layout, cause_of, tmp_path):
    heads = fit(kind, Language(tmp_path / "other", seed=1))
    assert cause_of(heads.save(tmp_path / "heads", layout)) == "other_weights"


def test_a_missing_vocabulary_map(cause_of, language, fitted, tmp_path):
    heads = fitted(Eagle3).save(tmp_path / "heads")
    weights = torch.load(f"{heads}/pytorch_model.bin")
    del weights["d2t"]
    torch.save(weights, f"{heads}/pytorch_model.bin")
    assert cause_of(heads) == "vocabulary_map"


def test_ids_where_d2t_wants_offsets(cause_of, fitted, tmp_path):
    heads = fitted(Eagle3).save(tmp_path / "heads")
    weights = torch.load(f"{heads}/pytorch_model.bin")
    weights["d2t"] = weights.pop("t2d").nonzero()[:, 0]
    torch.save(weights, f"{heads}/pytorch_model.bin")
    assert cause_of(heads) == "vocabulary_map"


@pytest.mark.parametrize("misplaced", [60, 30], ids=["all", "half"])
def test_a_token_map_in_another_order(misplaced, cause_of, language, fitted, tmp_path):
    ids = language.chat_tokens.sort().values
    heads = fitted(Medusa).save(tmp_path / "heads", "vllm", ids)
    weights = {
        name: value.clone() for name, value in load_file(f"{heads}/model.safetensors").items()
    }
    ids[:misplaced] = ids[:misplaced].flip(0)
    save_file(weights | {"token_map": ids}, f"{heads}/model.safetensors")
    assert cause_of(heads) == "vocabulary_map"


def test_draft_models(doctor, tiny, bad, tmp_path):
    flags = "--speculative-model-quantization", "none"
    code, report = doctor(tiny, *flags, drafters=[bad, tiny, tmp_path / "nowhere"])
    assert code == 1
    for row in entry(report, tiny)["agreement"]:
        assert row["top_1"] == row["exact"] == row["typical_acceptance_sampler"] == 1
        assert row["rejection_sampler"] == pytest.approx(1, abs=1e-4)
    assert entry(report, bad)["cause"]["name"] == "other_weights"
    assert entry(report, tmp_path / "nowhere")["cause"]["name"] == "refused"


def test_with_no_drafter_the_built_in_ones_are_ranked(doctor, language):
    code, report = doctor(language.path)
    assert code == 0
    names = [own["name"] for own in report["drafters"]]
    assert sorted(names) == ["[layerskip]", "[self]", "default drafters"]
    ranks = [(own["status"] == "pays", own["speed"]["speedup"]) for own in report["drafters"]]
    assert ranks == sorted(ranks, reverse=True)
    assert entry(report, "[self]")["agreement"][3]["top_1"] > 0.8
    assert list(report["machine"]["pass_ms"]) == ["1", "2", "4", "8", "16"]


def test_options_that_turn_speculation_off_are_pointed_out(doctor, bad):
    """This model is also too shallow for [layerskip], which nobody asked for."""
    code, report = doctor(bad, "--num-speculative-tokens", "0", "--no-default-drafters")
    assert code == 0
    assert "turns speculation off" in report["notes"][0]
    assert "[layerskip] is left out" in report["notes"][1]
    assert entry(report, "the options as given")["speed"]["drafters"] == []
    assert entry(report, "default drafters")["command"] == f"forerun serve {bad}"


def test_a_full_medusa_model_s_own_heads_are_examined(doctor):
    code, report = doctor(str(shared_path("data/checkpoints/medusa-full")))
    assert code == 1
    assert entry(report, "the model's own heads")["cause"]["name"] == "untrained"
    assert report["command"].endswith("--speculative-model '[ngram]'")


def test_too_many_tokens_for_good_heads(doctor, language, fitted, tmp_path):
    heads = fitted(Medusa).save(tmp_path / "my heads")
    code, report = doctor(language.path, "--num-speculative-tokens", "16", drafters=[heads])
    assert code == 1
    assert "at most 3" in entry(report, heads, 16)["cause"]["explanation"]
    automatic = entry(report, heads)
    assert automatic["cause"] is None
    words = ["forerun", "serve", language.path, "--speculative-model", heads]
    assert shlex.split(automatic["command"]) == words


def test_a_pasted_serve_command(doctor, language, fitted, tmp_path):
    heads = fitted(Medusa).save(tmp_path / "heads")
    speculation = json.dumps({"method": "medusa", "model": heads})
    flags = "--port", "9000", "--api-key", "secret", "--no-enable-prefix-caching"
    code, report = doctor(language.path, *flags, "--speculative-config", speculation)
    assert code == 0
    assert "secret" not in json.dumps(report)
    assert entry(report, heads)["command"] == (
        f"forerun serve {language.path} --no-enable-prefix-caching --speculative-model {heads} "
        "--port 9000 --api-key YOUR_KEY"
    )


def test_a_drafter_that_fails_while_it_runs(cause_of, fitted, tmp_path, monkeypatch):
    monkeypatch.setattr(ParallelDrafter, "observe", lambda *_: 1 / 0)
    assert cause_of(fitted(Medusa).save(tmp_path / "heads")) == "failed"


def test_the_text_report(doctor, language, tmp_path):
    heads = Medusa(language).save(tmp_path / "heads\x1b[2J")
    code, text = doctor(language.path, drafters=[heads], as_json=False)
    assert code == 1
    for part in ("20.0 GB/s", "3 Medusa heads", "top-5", "[untrained]", "forerun serve"):
        assert part in text
    assert "\x1b" not in text


def test_a_fault_of_the_model_is_not_blamed_on_the_drafter(doctor, tiny, bad):
    assert doctor(tiny, "--max-model-len", "99999", drafters=[bad]) == (1, "")


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    """The target of the block drafters, with a file of prompts in its language."""
    folder = tmp_path_factory.mktemp("models") / "toy"
    blocks.write_toy(folder)
    prompts = folder.with_name("prompts.jsonl")
    prompts.write_text("".join(json.dumps(own) + "\n" for own in blocks.PROMPTS))
    return str(folder), "--prompts", str(prompts), "--speculative-model-quantization", "none"


@pytest.mark.parametrize("name", ["dflash", "dflash2", "dspark"])
def test_good_block_drafters(name, doctor, toy):
    code, report = doctor(*toy, drafters=[blocks.RECORDED / name])
    own = entry(report, blocks.RECORDED / name)
    assert (code, own["cause"]) == (0, None)
    assert "layers 1, 3" in own["fit"]["sizes"]
    assert len(own["agreement"]) == blocks.depth_of(name)
    assert all(row["top_1"] > 0.6 for row in own["agreement"])


@pytest.mark.parametrize(
    ("name", "change", "cause", "advice"),
    [
        ("dflash", {"sample_from_anchor": True}, "shifted", "set to false"),
        ("dflash2", {"mask_token_id": 9000}, "refused", "masks with token 9000"),
    ],
)
def test_block_drafters_with_a_wrong_setting(name, change, cause, advice, doctor, toy, tmp_path):
    drafter = blocks.rewritten(name, tmp_path / "drafter", lambda config: config | change)
    code, report = doctor(*toy, drafters=[drafter])
    found = entry(report, drafter)["cause"]
    assert (code, found["name"]) == (1, cause)
    assert advice in found["explanation"]


def test_pard(doctor, tiny, tmp_path):
    pard = write_llama(tmp_path / "pard")
    edit_json(tmp_path / "pard" / "config.json", pard_token=5)
    own = entry(doctor(tiny, "--speculative-model-quantization", "none", drafters=[pard])[1], pard)
    assert "PARD" in own["description"]
    first, second, *_ = (row["top_1"] for row in own["agreement"])
    assert first == 1 > 0.5 > second  # it has the model's weights, and never learnt its masks


class _OneLayersWork(Eagle3):
    """Heads that read what one layer adds, so that its neighbours tell them nothing."""

    def __init__(self, language):
        super().__init__(language)
        one = 30 * torch.eye(HIDDEN)
        self.fc.requires_grad_(False).weight.copy_(torch.cat([-one, one, 0 * one], 1))


def test_layer_ids_that_are_off_by_one(doctor, language, tmp_path):
    heads = fit(_OneLayersWork, language, before_norm=True).save(tmp_path / "heads")
    edit_json(tmp_path / "heads" / "config.json", eagle_aux_hidden_state_layer_ids=[0, 1, 2])
    cause = entry(doctor(language.path, drafters=[heads])[1], heads)["cause"]
    assert cause["name"] == "other_layers"
    assert "Add 1 to each" in cause["explanation"]


@pytest.mark.parametrize("kind", ["[mtp]", "assistant"])
def test_a_models_own_drafter(kind, doctor, tmp_path):
    """It is random. What the doctor counts is still what transformers does."""
    is_mtp = kind == "[mtp]"
    oracle = MtpOracle(tmp_path / "model", "qwen35") if is_mtp else AssistantOracle(tmp_path)
    named = [] if is_mtp else [oracle.drafter_path]
    prompt = random_prompt(20)
    (tmp_path / "own.jsonl").write_text(json.dumps(prompt))
    flags = "--prompts", str(tmp_path / "own.jsonl"), "--speculative-model-quantization", "none"
    code, report = doctor(oracle.path, *flags, drafters=named)
    own = entry(report, [*named, kind][0])
    assert (code, own["status"]) == (1, "broken")
    assert own["cause"]["name"] == "untrained"
    assert ("--speculative-model '[ngram]'" in report["command"]) == is_mtp  # which turns it off

    params = greedy(max_tokens=48, ignore_eos=False)
    tokens = [*prompt["prompt_token_ids"], *answer(plain(oracle.path), prompt, params).token_ids]
    hits = [
        tokens[end] in oracle.logits(tokens[:end], ()).argsort()[-5:]
        for end in range(21, len(tokens))
    ]
    first = own["agreement"][0]
    assert (first["samples"], first["top_5"]) == (len(hits), pytest.approx(sum(hits) / len(hits)))
