"""A toy language for block drafters, and the drafters that speculators has learnt it with."""

import json
import random
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from support.families import write_random
from support.heads import write_heads
from support.models import VOCAB_SIZE
from support.runs import drafted

RECORDED = Path(__file__).parents[1] / "data" / "speculators"
WORDS = list(range(100, 132))
MASK = 7
WIDTH = 32
ANSWER_TOKENS = 36
_TARGET = {
    "model_type": "qwen3_5_text",
    "architectures": ["Qwen3_5ForCausalLM"],
    "vocab_size": VOCAB_SIZE,
    "hidden_size": WIDTH,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
    "linear_conv_kernel_dim": 4,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5},
    "tie_word_embeddings": False,
    "eos_token_id": 0,
}


@torch.no_grad()
def write_toy(folder):
    """Writes a tiny Qwen3.5, the same on every machine, and returns transformers' model of it.

    Each of WORDS has a likely successor and a runner-up, and the context decides between them.
    """
    model = write_random(folder, _TARGET).requires_grad_(False)
    embedding, head = model.get_input_embeddings().weight, model.lm_head.weight
    order = torch.tensor(np.random.RandomState(0).permutation(WORDS))
    head.zero_()
    head[order.roll(-1)] += embedding[order]
    head[order.roll(-7)] += 0.75 * embedding[order]
    head *= 2
    embedding *= 32
    model.save_pretrained(folder)
    return model


def toy_prompt(length, seed=0):
    return {"prompt_token_ids": random.Random(seed).choices(WORDS, k=length)}


PROMPTS = [toy_prompt(21), toy_prompt(38, seed=1)]


def continued(model, prompts, length):
    """The prompts, which are equally long, each with its greedy answer."""
    options = {"max_new_tokens": length, "min_new_tokens": length, "pad_token_id": 0}
    return model.generate(torch.tensor(prompts), do_sample=False, **options)


@torch.no_grad()
def layer_inputs(model, tokens, layers):
    """[texts, tokens, layers * WIDTH]: the states that enter these layers."""
    states = model(tokens, output_hidden_states=True).hidden_states
    return torch.cat([states[layer] for layer in layers], -1)


def accepted_lengths(tokens, prompt_length, chain_at, depth):
    """How many tokens each step accepts of `chain_at(root)`, when it makes this text."""
    root, lengths = prompt_length, []
    while root < len(tokens) - 2:  # the model adds a token of its own to each draft
        chain = list(chain_at(root))[: min(depth, len(tokens) - root - 2)]
        hits = [guess == token for guess, token in zip(chain, tokens[root + 1 :], strict=False)]
        lengths.append([*hits, False].index(False))
        root += lengths[-1] + 1
    return np.bincount(lengths, minlength=depth + 1).tolist()


def depth_of(name):
    return np.load(RECORDED / name / "drafts.npz")["best0"].shape[1]


def assert_recorded_logits(seen, name):
    recorded = dict(np.load(RECORDED / name / "drafts.npz"))
    for (known, path), row in seen.items():
        at = int(list(known[:21]) != PROMPTS[0]["prompt_token_ids"])
        place = len(known) - 1 - len(PROMPTS[at]["prompt_token_ids"]), len(path)
        best = recorded[f"best{at}"][place]
        assert row.argmax() == best[0]
        np.testing.assert_allclose(row[best], recorded[f"logits{at}"][place], atol=2e-3)


def exactly(model, drafter, length=None, **options):
    """An engine in which the drafter computes in float32, as its oracle does."""
    exact = {"speculative_model_quantization": "none", "dtype": "float32"}
    return drafted(model, str(drafter), length, **exact | options)


def rewritten(name, folder, config=lambda own: own, tensors=lambda own: own) -> str:
    """A copy of a recorded drafter, whose config and tensors pass through these functions."""
    own = json.loads((RECORDED / name / "config.json").read_text())
    stored = load_file(RECORDED / name / "model.safetensors")
    return write_heads(folder, config(own), tensors(stored))


def authors_config(config, architecture="DFlashDraftModel", **more):
    """A config of speculators as DFlash's authors write it, with these keys beside its own."""
    own = {key: value for key, value in config.items() if key.startswith(("conv_", "selector_"))}
    own["target_layer_ids"] = [layer - 1 for layer in config["aux_hidden_state_layer_ids"]]
    own["mask_token_id"] = config["mask_token_id"]
    outer = {"architectures": [architecture], "block_size": config["block_size"]}
    decoder = config["transformer_layer_config"] | {"num_target_layers": 4}
    return decoder | outer | {"dflash_config": own} | more
