"""Writes tests/data/speculators: block drafters that speculators 0.9.0 trains on the toy language
and saves, each with what speculators itself drafts from every token of the answers to PROMPTS.

    pip install --no-deps --target LIBS speculators==0.9.0
    PYTHONPATH=LIBS:tests python -m support.record_speculators
"""

import tempfile

import numpy as np
import torch
from speculators.config import SpeculatorsConfig, VerifierConfig
from speculators.models.dflash import DFlashDraftModel, core
from speculators.models.dflash2 import DFlash2DraftModel
from speculators.models.dspark import DSparkDraftModel
from speculators.proposals.greedy import GreedyTokenProposalConfig
from torch.nn import functional as F
from transformers import Qwen3Config

from support import blocks
from support.blocks import MASK, WIDTH, WORDS
from support.models import VOCAB_SIZE

BLOCK = 6
TAPS = [1, 3]
SLIDING = {"sliding_window": 5, "use_sliding_window": True}
SLIDING["layer_types"] = ["sliding_attention", "full_attention"]
REDUCED = {"draft_vocab_size": len(WORDS)}
SELECTOR = {"conv_kernel_size": 3, "conv_group_size": 8, "selector_rank": 8, "selector_top_k": 6}
GATED = {"markov_head_type": "gated", "sliding_window_non_causal": True}
RNN = {"markov_head_type": "rnn", "sample_from_anchor": False, "confidence_head_with_markov": False}
KINDS = {
    "dflash": (DFlashDraftModel, SLIDING, REDUCED),
    "dflash2": (DFlash2DraftModel, {}, SELECTOR),
    "dspark": (DSparkDraftModel, {}, REDUCED | {"markov_rank": 8}),
    "dspark-gated": (DSparkDraftModel, SLIDING, GATED | {"markov_rank": 8}),
    "dspark-rnn": (DSparkDraftModel, {}, RNN | {"markov_rank": 8}),
}


def new_drafter(kind, layers, options, target):
    sizes = {"hidden_size": WIDTH, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 8}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    decoder = Qwen3Config(vocab_size=VOCAB_SIZE, initializer_range=0.15, **sizes, **heads, **layers)
    decoder._attn_implementation = "eager"
    config = kind.config_class(
        transformer_layer_config=decoder,
        block_size=BLOCK,
        aux_hidden_state_layer_ids=TAPS,
        mask_token_id=MASK,
        speculators_config=SpeculatorsConfig(
            algorithm=kind.config_class.model_fields["speculators_model_type"].default,
            proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=BLOCK - 1)],
            default_proposal_method="greedy",
            verifier=VerifierConfig(name_or_path="toy", architectures=["Qwen3_5ForCausalLM"]),
        ),
        **{"draft_vocab_size": VOCAB_SIZE} | options,
    )
    drafter = kind(config)
    ids = torch.tensor(WORDS) if drafter.use_draft_vocab else torch.arange(VOCAB_SIZE)
    drafter.load_vocab_mappings(torch.isin(torch.arange(VOCAB_SIZE), ids), ids - ids.argsort())
    drafter.embed_tokens.weight.copy_(target.get_input_embeddings().weight)
    drafter.lm_head.weight.copy_(target.lm_head.weight[ids])
    return drafter, ids


def run_blocks(drafter, states, tokens, documents, anchors):
    """The hidden states and the logits [anchors, rows, ...] of a block at each anchor."""
    core.select_anchors = lambda *_: (anchors, torch.ones(len(anchors), dtype=torch.bool))
    last = torch.zeros(*tokens.shape, WIDTH)
    inputs = states, tokens, torch.ones_like(tokens), last, documents
    hidden, logits, *_ = drafter._backbone_forward(*inputs, max_anchors=len(anchors))
    return hidden.view(len(anchors), BLOCK, -1), logits.view(len(anchors), BLOCK, -1)


def chained(drafter, hidden, logits, previous, others=-torch.inf):
    """The logits of each row after the token that `previous` holds for it."""
    if markov := getattr(drafter, "markov_head", None):
        return logits + markov.block_bias(prev_token_ids=previous, hidden_states=hidden)
    if selector := getattr(drafter, "candidate_selector", None):
        ids, scores = selector.select(logits, hidden, previous)
        return (logits + others).scatter(-1, ids, scores)
    return logits


def confidence(drafter, hidden, previous):
    if drafter.config.confidence_head_with_markov:
        hidden = torch.cat([hidden, drafter.markov_head.prev_embeddings(previous)], -1)
    return drafter.confidence_head(hidden).sigmoid()


def train(drafter, ids, texts, states):
    trained = [own for own in drafter.parameters() if own.requires_grad]
    optimizer = torch.optim.Adam(trained, lr=0.01)
    first, length = int(not drafter.config.sample_from_anchor), texts.shape[1]
    documents = torch.arange(4).repeat_interleave(length)[None]
    for _ in range(400):
        batch = torch.randint(len(texts), (4,))
        tokens, own = texts[batch].flatten()[None], states[batch].flatten(0, 1)[None]
        anchors = torch.randint(4, length - BLOCK, (32,)) + length * torch.randint(4, (32,))
        hidden, logits = run_blocks(drafter, own, tokens, documents, anchors)
        places = anchors[:, None] + torch.arange(BLOCK) + 1 - first
        previous = tokens[0, (places - 1).maximum(anchors[:, None])]
        logits = chained(drafter, hidden, logits, previous, others=0)[:, first:]
        wanted = torch.searchsorted(ids, tokens[0, places[:, first:]])
        loss = F.cross_entropy(logits.movedim(2, 1), wanted)
        if getattr(drafter, "confidence_head", None):
            chances = confidence(drafter, hidden.detach(), previous)[:, first:]
            loss = loss + F.binary_cross_entropy(chances, (logits.argmax(-1) == wanted).float())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    for own in [*trained, *[drafter.lm_head.weight] * drafter.use_draft_vocab]:  # as it is saved
        own.data = own.data.bfloat16().float()


@torch.no_grad()
def draft(drafter, ids, target, prompt):
    """By root and depth: the 4 best tokens along the greedy chain, and their logits."""
    tokens = blocks.continued(target, [prompt], blocks.ANSWER_TOKENS)
    anchors = torch.arange(len(prompt), tokens.shape[1])
    padded = F.pad(tokens, (0, BLOCK))
    states = blocks.layer_inputs(target, padded, TAPS)
    hidden, logits = run_blocks(drafter, states, padded, torch.zeros_like(padded), anchors)
    first = int(not drafter.config.sample_from_anchor)
    hidden, logits = hidden[:, first:], logits[:, first:]
    previous = tokens[0, anchors, None].repeat(1, BLOCK - first)
    for row in range(1, BLOCK - first):
        previous[:, row] = ids[chained(drafter, hidden, logits, previous)[:, row - 1].argmax(-1)]
    best = chained(drafter, hidden, logits, previous).topk(4)
    found = {"tokens": tokens[0].short(), "best": ids[best.indices].short(), "logits": best.values}
    if getattr(drafter, "confidence_head", None):
        found["confidence"] = confidence(drafter, hidden, previous)
    return found


def main():
    with tempfile.TemporaryDirectory() as folder:
        target = blocks.write_toy(folder)
    prompts = [blocks.toy_prompt(4, seed)["prompt_token_ids"] for seed in range(2, 130)]
    texts = blocks.continued(target, prompts, 44)
    states = blocks.layer_inputs(target, texts, TAPS)
    for name, (kind, layers, options) in KINDS.items():
        torch.manual_seed(0)
        drafter, ids = new_drafter(kind, layers, options, target)
        train(drafter, ids, texts, states)
        found = {
            f"{key}{at}": value.numpy()
            for at, prompt in enumerate(blocks.PROMPTS)
            for key, value in draft(drafter.eval(), ids, target, prompt["prompt_token_ids"]).items()
        }
        drafter.bfloat16().save_pretrained(blocks.RECORDED / name)
        for code in (blocks.RECORDED / name).glob("*.py"):
            code.unlink()
        np.savez_compressed(blocks.RECORDED / name / "drafts.npz", **found)


if __name__ == "__main__":
    main()
