"""Block drafters against speculators and transformers: their logits at every step, and the
acceptance that follows. A wrong convention would leave the text right, and show only here."""

import numpy as np
import pytest
import torch
import transformers
from torch.nn import functional as F

from support import blocks
from support.architectures import edit_json
from support.blocks import (
    ANSWER_TOKENS,
    MASK,
    PROMPTS,
    RECORDED,
    WIDTH,
    depth_of,
    exactly,
    rewritten,
)
from support.drafts import drafter_of, engine_of, watch_logits
from support.families import GGUF_FOLDER, converted_gguf
from support.gguf_files import requantized
from support.models import VOCAB_SIZE, oracle_logits, write_llama
from support.runs import answer, drafted, greedy, random_prompt

KINDS = ["dflash", "dflash2", "dspark", "dspark-gated", "dspark-rnn"]
PARAMS = greedy(max_tokens=ANSWER_TOKENS)


def assert_recorded_logits(seen, name):
    recorded = dict(np.load(RECORDED / name / "drafts.npz"))
    for (known, path), row in seen.items():
        at = int(list(known[:21]) != PROMPTS[0]["prompt_token_ids"])
        place = len(known) - 1 - len(PROMPTS[at]["prompt_token_ids"]), len(path)
        best = recorded[f"best{at}"][place]
        assert row.argmax() == best[0]
        np.testing.assert_allclose(row[best], recorded[f"logits{at}"][place], atol=2e-3)


def assert_as_recorded(llm, name):
    """Drafts for both prompts at once, and again from the prefix cache."""
    recorded, depth = np.load(RECORDED / name / "drafts.npz"), depth_of(name)
    seen = watch_logits(llm)
    for is_cached in (False, True):
        seen.clear()
        for at, output in enumerate(llm.generate(PROMPTS, PARAMS, use_tqdm=False)):
            tokens, first = recorded[f"tokens{at}"].tolist(), len(output.prompt_token_ids)
            [own] = output.outputs
            assert list(own.token_ids) == tokens[first:]
            assert bool(output.num_cached_tokens) == is_cached
            chains = dict(enumerate(recorded[f"best{at}"][:, :, 0], first))
            wanted = blocks.accepted_lengths(tokens, first, chains.__getitem__, depth)
            assert own.spec_decode_metrics.acceptance_histogram == wanted
            assert 0 < wanted[-1] < sum(wanted)  # some drafts are accepted whole, and some not
        assert len(seen) > 8 * depth
        assert_recorded_logits(seen, name)


@pytest.mark.parametrize("name", KINDS)
def test_as_speculators_drafts(name, toy, backend, caplog):
    assert_as_recorded(exactly(toy.path, RECORDED / name, depth_of(name)), name)
    assert "ignored" not in caplog.text


def test_in_small_chunks_and_under_preemption(toy):
    tight = {"max_num_batched_tokens": 16, "num_gpu_blocks_override": 7, "max_model_len": 80}
    llm = exactly(toy.path, RECORDED / "dflash2", 5, **tight)
    seen = watch_logits(llm)
    llm.generate(PROMPTS, PARAMS, use_tqdm=False)
    assert engine_of(llm).stats().preemptions
    # Without spare slots a block is cut short, and is no longer the one that was recorded.
    whole = {known for known, path in seen if len(path) == 4}
    assert len(whole) > 8
    assert_recorded_logits({key: row for key, row in seen.items() if key[0] in whole}, "dflash2")


@pytest.mark.parametrize("name", ["dspark", "dspark-rnn"])
def test_the_confidence_head_weighs_first_choices(name, toy):
    llm = exactly(toy.path, RECORDED / name, depth_of(name))
    drafter, chances = drafter_of(llm), []
    reweigh = drafter.reweigh
    drafter.reweigh = lambda row, ranking: (
        chances.append(2 * reweigh(row, [(0, 0.0)])[0][1]) or ranking
    )
    answer(llm, PROMPTS[0], PARAMS)
    wanted = np.load(RECORDED / name / "drafts.npz")["confidence0"][0]
    np.testing.assert_allclose(chances[: len(wanted)], wanted, atol=1e-3)


def with_neighbours_paired(tensors):
    def paired(tensor):
        return tensor.unflatten(0, (-1, 2, 4)).transpose(1, 2).flatten(0, 2)

    rotated = ("q_proj.weight", "k_proj.weight", "q_norm.weight", "k_norm.weight")
    return {name: paired(t) if name.endswith(rotated) else t for name, t in tensors.items()}


def deepseek_config(config):
    flat = blocks.authors_config(config, "Qwen3DSparkModel", markov_rank=8)
    return flat.pop("dflash_config") | flat


def specforge_config(config):
    own = blocks.authors_config(config, "DSparkDraftModel")
    own["dflash_config"] |= {"projector_type": "dspark", "attention_mode": "gqa", "markov_rank": 8}
    return own


def liquid_config(config):
    more = {"markov_rank": 8, "rope_is_neox_style": False, "draft_vocab_size": 32}
    return blocks.authors_config(config, "Lfm2DSparkDraftModel", **more)


def with_taps_reversed(tensors):
    return tensors | {"fc.weight": tensors["fc.weight"].roll(WIDTH, 1)}


LAYOUTS = {
    "z-lab": ("dflash2", lambda own: blocks.authors_config(own, "DFlash2DraftModel")),
    "deepseek": ("dspark", deepseek_config, lambda own: {f"model.{k}": v for k, v in own.items()}),
    "specforge": ("dspark", specforge_config),
    "liquid": ("dspark", liquid_config, with_neighbours_paired),
    "taps out of order": (
        "dflash2",
        lambda own: own | {"aux_hidden_state_layer_ids": [3, 1]},
        with_taps_reversed,
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_other_layouts(layout, toy, tmp_path, caplog):
    name, *changes = LAYOUTS[layout]
    assert_as_recorded(exactly(toy.path, rewritten(name, tmp_path, *changes), depth_of(name)), name)
    assert "ignored" not in caplog.text


@pytest.mark.parametrize("layout", ["z-lab", "liquid"])
def test_gguf_files_of_llama_cpp(layout, toy, tmp_path, caplog):
    name, *changes = LAYOUTS[layout]
    folder = rewritten(name, tmp_path / "drafter", *changes)
    path = converted_gguf(name, folder, target_model_dir=toy.path)
    assert_as_recorded(exactly(toy.path, path, depth_of(name)), name)
    assert "ignored" not in caplog.text


def test_a_quantized_gguf_file(toy, tmp_path):
    codes = requantized(GGUF_FOLDER / "dflash2.gguf", tmp_path / "codes.gguf", "Q8_0")
    own = answer(drafted(toy.path, codes, 5), PROMPTS[0], PARAMS)
    assert own.spec_decode_metrics.acceptance_histogram[-1] >= 3


class Muse:
    """transformers' DFlash, which learns the toy language."""

    def __init__(self, target):
        torch.manual_seed(0)
        sizes = {"hidden_size": WIDTH, "intermediate_size": 32, "num_hidden_layers": 2}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
        ids = {"bos_token_id": 1, "eos_token_id": 0, "pad_token_id": 0, "mask_token_id": MASK}
        own = {"block_size": 5, "target_layer_ids": [0, 2], "sliding_window": 6}
        config = transformers.MuseGlimmerAssistantConfig(
            initializer_range=0.15, **sizes, **heads, **ids, **own
        )
        self.target, self.model = target, transformers.MuseGlimmerAssistantModel(config)
        prompts = [blocks.toy_prompt(4, seed)["prompt_token_ids"] for seed in range(2, 66)]
        texts = blocks.continued(target, prompts, 16)
        states = blocks.layer_inputs(target, texts, [1, 3])
        optimizer = torch.optim.Adam(self.model.parameters(), lr=0.02)
        for root in torch.randint(4, 16, (80,)).tolist():
            logits = self.logits(texts[:, root], states[:, :root])
            optimizer.zero_grad()
            F.cross_entropy(logits.movedim(2, 1), texts[:, root + 1 : root + 5]).backward()
            optimizer.step()

    def logits(self, roots, states, **options):
        block = self.target.get_input_embeddings()(F.pad(roots[:, None], (0, 4), value=MASK))
        cache = transformers.cache_utils.DFlashCache(config=self.model.config)
        cache.set_previous_accepted_tokens(states.shape[1])
        hidden = self.model(block, states, cache=cache, **options).last_hidden_state
        return self.target.lm_head(hidden[:, 1:])


def causal_window(root):
    """DFlash's authors make a sliding layer causal, and count a row itself into its window."""
    distances = torch.arange(root, root + 5)[:, None] - torch.arange(root + 5)
    hidden = (distances < 0) | (distances >= 6)
    return {"attention_mask": {"sliding_attention": (hidden * -1e9)[None, None]}}


def test_as_transformers_drafts(toy, tmp_path):
    muse = Muse(toy.model)
    muse.model.eval().save_pretrained(tmp_path)
    [tokens] = blocks.continued(toy.model, [PROMPTS[0]["prompt_token_ids"]], ANSWER_TOKENS)
    states = blocks.layer_inputs(toy.model, tokens[None], [1, 3])
    for options in (lambda root: {}, causal_window):
        with torch.no_grad():
            wanted = {
                root: muse.logits(tokens[[root]], states[:, :root], **options(root))[0].numpy()
                for root in range(21, len(tokens))
            }
        llm = exactly(toy.path, tmp_path, 4)
        seen, own = watch_logits(llm), answer(llm, PROMPTS[0], PARAMS)
        for (known, path), row in seen.items():
            np.testing.assert_allclose(row, wanted[len(known) - 1][len(path)], atol=2e-3)
        chains = {root: logits.argmax(1) for root, logits in wanted.items()}
        lengths = blocks.accepted_lengths(tokens.tolist(), 21, chains.__getitem__, 4)
        assert own.spec_decode_metrics.acceptance_histogram == lengths
        assert 0 < lengths[-1] < sum(lengths)
        edit_json(tmp_path / "config.json", model_type="qwen3")  # as its authors would save it


def test_pard_reads_masks_and_forgets_them(tiny, tiny_oracle, tmp_path, backend, caplog):
    pard = write_llama(tmp_path)  # the target's weights, so each first guess is right
    edit_json(tmp_path / "config.json", pard_token=VOCAB_SIZE - 1, spd_type="pard")
    llm = exactly(tiny, pard, 4)
    seen = watch_logits(llm)
    for _ in range(2):  # the second time from the prefix cache
        seen.clear()
        own = answer(llm, random_prompt(40), greedy(max_tokens=12))
        histogram = own.spec_decode_metrics.acceptance_histogram
        assert histogram[0] == 0 < histogram[1]
        assert max(len(path) for _, path in seen) == 3
        for (known, path), row in seen.items():
            wanted = oracle_logits(tiny_oracle, [*known, *[VOCAB_SIZE - 1] * len(path)])[-1]
            np.testing.assert_allclose(row, wanted, atol=1e-3)
    assert set(own.spec_decode_metrics.accepted_tokens_by_drafter) == {"pard"}
    assert "ignored" not in caplog.text
