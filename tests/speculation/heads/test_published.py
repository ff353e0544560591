"""Checkpoints that the original tools wrote, with the logits that those tools compute."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from forerun import LLM
from forerun.errors import ForerunError
from support.drafts import drafter_of, watch_logits
from support.runs import answer, drafted, essence, greedy, plain, shared_path

FOLDERS = [
    "medusa-original",
    "medusa-full",
    "medusa-tgi-v1",
    "medusa-tgi-v2",
    "medusa-vllm",
    "medusa-vllm-truncated",
    "eagle1",
    "eagle3",
    "eagle3-speculators",
    "mlp-speculator",
    "mlp-speculator-tied",
]
UNQUANTIZED = {"speculative_model_quantization": "none"}


def folder(name):
    return shared_path(f"data/checkpoints/{name}")


def assert_expected_drafts(llm, name):
    expected = load_file(folder(name) / "expected.safetensors")
    cases = json.loads((folder(name) / "expected.json").read_text())["cases"]
    seen, token_map = watch_logits(llm), drafter_of(llm).network.token_map
    for index, case in enumerate(cases):
        answer(llm, {"prompt_token_ids": case["prompt"]}, greedy(max_tokens=8))
        tokens, drafts = (*case["prompt"], case["next_token"]), tuple(case["draft_tokens"])
        logits = np.stack([seen[tokens, drafts[:depth]] for depth in range(3)])
        assert tuple(logits.argmax(axis=1)) == drafts
        if token_map is not None:
            assert (np.isfinite(logits).sum(axis=1) == 128).all()
            logits = logits[:, token_map]
        np.testing.assert_allclose(logits, expected[f"draft_logits.{index}"], atol=1e-4)


@pytest.mark.parametrize("name", FOLDERS)
def test_draft_logits_and_tokens(name, caplog):
    assert_expected_drafts(drafted(folder("target"), folder(name), 3, **UNQUANTIZED), name)
    assert ("were made for" in caplog.text) == (name == "medusa-full")


@pytest.mark.parametrize("name", FOLDERS)
@pytest.mark.parametrize("quantization", [None, "int4"])
def test_the_output_is_unchanged(name, quantization):
    prompt = {"prompt_token_ids": list(range(5, 45))}
    off = plain(folder("target"))
    on = drafted(folder("target"), folder(name), 3, speculative_model_quantization=quantization)
    for params in (greedy(logprobs=2), greedy(logprobs=2, temperature=0.9, seed=1)):
        completion = answer(on, prompt, params)
        assert essence(completion) == essence(answer(off, prompt, params))
        assert completion.spec_decode_metrics.num_draft_tokens > 0


@pytest.mark.parametrize("name", ["medusa-full", "eagle3-speculators", "medusa-tgi-v2"])
def test_as_the_only_argument(name, caplog):
    assert_expected_drafts(LLM(folder(name), num_speculative_tokens=3, **UNQUANTIZED), name)
    assert "WARNING" not in caplog.text


def test_heads_that_name_no_model_cannot_be_the_only_argument():
    with pytest.raises(ForerunError, match="does not name their model"):
        LLM(folder("medusa-vllm"))


def test_named_heads_win_over_a_full_model_s_own():
    llm = drafted(folder("medusa-full"), folder("eagle3"), 3, **UNQUANTIZED)
    assert_expected_drafts(llm, "eagle3")


def test_heads_cut_out_of_a_full_model_into_its_subfolder(tmp_path):
    model = shutil.copytree(folder("medusa-full"), tmp_path / "model")
    model.chmod(0o755)
    tensors = {}
    for shard in model.glob("*.bin"):
        tensors |= torch.load(shard)
    (model / "heads").mkdir()
    cut = {name: tensor for name, tensor in tensors.items() if name.startswith("medusa_head.")}
    torch.save(cut, model / "heads" / "heads.pt")

    assert_expected_drafts(drafted(model, model / "heads", 3, **UNQUANTIZED), "medusa-full")
    with pytest.raises(ForerunError, match=r"is 16, but .* holds 3 Medusa heads"):
        drafted(model, model / "heads", 16)
