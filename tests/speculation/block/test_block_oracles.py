"""Block drafters against speculators and transformers: their logits at every step, and the
acceptance that follows. A wrong convention would leave the text right, and show only here."""

import re

import gguf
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
    assert_recorded_logits,
    depth_of,
    exactly,
    rewritten,
)
from support.drafts import drafter_of, engine_of, watch_logits
from support.families import GGUF_FOLDER, converted_gguf, write_random
from support.gguf_files import finish, requantized
from support.models import VOCAB_SIZE, oracle_logits, write_llama
from support.mtp import GEMMA
from support.quantizers import write_quantized
from support.runs import answer, drafted, greedy, random_prompt

KINDS = ["dflash", "dflash2", "dspark", "dspark-gated", "dspark-rnn"]
LFM = {"model_type": "lfm2", "architectures": ["Lfm2ForCausalLM"], "vocab_size": VOCAB_SIZE}
LFM |= {"hidden_size": WIDTH, "intermediate_size": 40, "block_auto_adjust_ff_dim": False}
LFM |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
LFM |= {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2, "conv_L_cache": 3}
PARAMS = greedy(max_tokens=ANSWER_TOKENS)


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


def with_the_targets_rotation(config):
    """speculators copies these settings, takes those of sliding layers, and rotates whole heads."""
    decoder = config["transformer_layer_config"]
    sliding = decoder["rope_parameters"] | {"partial_rotary_factor": 0.25, "mrope_section": [1, 0]}
    decoder["rope_parameters"] = {"sliding_attention": sliding, "full_attention": {"rope_theta": 9}}
    return config


LAYOUTS = {
    "the target's rotation": ("dflash", with_the_targets_rotation),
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
    """transformers' DFlash, for a target of the toy's width."""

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

    def learn_the_toy(self):
        prompts = [blocks.toy_prompt(4, seed)["prompt_token_ids"] for seed in range(2, 66)]
        texts = blocks.continued(self.target, prompts, 16)
        states = blocks.layer_inputs(self.target, texts, [1, 3])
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
    muse.learn_the_toy()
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


def test_a_gguf_file_of_ik_llama_cpp(toy, tmp_path, caplog):
    """It has other names, and counts the layers whose outputs are read."""
    reader = gguf.GGUFReader(GGUF_FOLDER / "dspark.gguf")
    writer = gguf.GGUFWriter(tmp_path / "ik.gguf", "dflash-draft")
    for key, field in reader.fields.items():
        if key.startswith("dflash.") and not key.endswith(("block_size", "target_layers")):
            writer.add_key_value(f"dflash-draft.{key[7:]}", field.contents(), *field.types)
    writer.add_uint32("dflash-draft.dflash.block_size", 6)
    writer.add_uint32("dflash-draft.dflash.mask_token_id", MASK)
    writer.add_uint32("dflash-draft.dflash.n_target_features", 2 * WIDTH)
    writer.add_array("dflash-draft.dflash.target_layer_ids", [0, 2])
    for tensor in reader.tensors:
        name = re.sub("^fc", "dflash_fc", tensor.name).replace("ffn_norm", "post_attention_norm")
        writer.add_tensor(name.replace("enc.output_norm", "dflash_hidden_norm"), tensor.data)
    finish(writer)
    assert_as_recorded(exactly(toy.path, tmp_path / "ik.gguf", 6), "dspark")
    assert "ignored" not in caplog.text


def test_a_quantized_checkpoint(toy, tmp_path):
    def widened(tensors):
        return {name: tensor.float() for name, tensor in tensors.items()}

    source = rewritten("dflash2", tmp_path / "floats", tensors=widened)
    pair = write_quantized(
        source, tmp_path, "compressed-tensors", covers=lambda name: "mlp." in name
    )
    seen = []
    for drafter in pair:
        llm = exactly(toy.path, drafter, 5)
        seen.append(watch_logits(llm))
        assert answer(llm, PROMPTS[0], PARAMS).spec_decode_metrics.num_accepted_draft_tokens > 12
    for key, row in seen[0].items():
        np.testing.assert_allclose(row, seen[1][key], atol=2e-3)


@pytest.mark.parametrize("family", ["gemma4", "lfm2"])
def test_other_targets_as_transformers_drafts_for_them(family, tmp_path):
    """Gemma scales its embeddings, and shares KV between layers. LFM convolves."""
    target = write_random(tmp_path / "target", GEMMA if family == "gemma4" else LFM)
    muse = Muse(target)
    muse.model.eval().save_pretrained(tmp_path / "drafter")
    llm = exactly(str(tmp_path / "target"), tmp_path / "drafter", 4)
    seen = watch_logits(llm)
    answer(llm, random_prompt(20), greedy(max_tokens=6))
    assert len(seen) >= 4
    for (known, path), row in seen.items():
        tokens = torch.tensor([known])
        wanted = muse.logits(tokens[:, -1], blocks.layer_inputs(target, tokens[:, :-1], [1, 3]))
        np.testing.assert_allclose(row, wanted[0, len(path)].detach(), atol=2e-3)
