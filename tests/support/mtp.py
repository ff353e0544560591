"""Tiny models with an MTP layer or an assistant, and oracles made of transformers' modules."""

import copy
import re
from pathlib import Path

import numpy as np
import torch
from transformers.modeling_layers import MtpModel

from support.architectures import edit_tensors
from support.families import randomize, write_random
from support.models import VOCAB_SIZE

_SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "eos_token_id": 0,
}
_QWEN = _SIZES | {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.25},
    "tie_word_embeddings": True,
}
_COUNTED = {"mtp_num_hidden_layers": 1}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 8}
_QWEN_MOE = _QWEN | _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 12}
_STREAMS = {"hc_count": 3, "hc_lowrank": 6, "output_gate_type": "sigmoid", "ple_layer_ids": []}
_STREAMS |= {"indexer_budget": 8, "indexer_compress_ratio": 4, "indexer_kv_heads": 1}
_STREAMS |= {"indexer_n_heads": 16, "indexer_head_dim": 8}
_ROUTED = _SIZES | _EXPERTS | {"n_routed_experts": 4, "n_shared_experts": 1}
_ROUTED |= {"n_group": 1, "topk_group": 1, "num_nextn_predict_layers": 1}
_LATENT = _ROUTED | {"num_key_value_heads": 4, "first_k_dense_replace": 1, "rope_theta": 500.0}
_LATENT |= {"q_lora_rank": 14, "kv_lora_rank": 20, "v_head_dim": 10}
_LATENT |= {"qk_nope_head_dim": 12, "qk_rope_head_dim": 8}
_PLAIN_HEADS = {"head_dim": 16, "attention_bias": True, "use_qk_norm": True}
_PLAIN_HEADS |= {"first_k_dense_replace": 1, "rope_theta": 500.0, "norm_topk_prob": True}
_PLAIN_HEADS |= {"rms_norm_eps": 1e-5}
_MAMBA = _ROUTED | {"hybrid_override_pattern": "M*E", "num_hidden_layers": 3, "head_dim": 8}
_MAMBA |= {"mamba_num_heads": 8, "mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 12}
_MAMBA |= {"conv_kernel": 4, "layer_norm_epsilon": 1e-3, "moe_shared_expert_intermediate_size": 12}
_MAMBA |= {"norm_topk_prob": True, "routed_scaling_factor": 2.5}


def _config(model_type, architecture, settings):
    return settings | {"model_type": model_type, "architectures": [f"{architecture}ForCausalLM"]}


FAMILIES = {
    "qwen35": _config("qwen3_5_text", "Qwen3_5", _QWEN | _COUNTED),
    "qwen35moe": _config("qwen3_5_moe_text", "Qwen3_5Moe", _QWEN_MOE | _COUNTED),
    "qwen3next": _config("qwen3_next", "Qwen3Next", _QWEN_MOE),  # whose config counts none
    "qwen4exp": _config("qwen4_exp_text", "Qwen4Exp", _QWEN_MOE | _STREAMS | _COUNTED),
    "glm4_moe_lite": _config("glm4_moe_lite", "Glm4MoeLite", _LATENT),
    "glm4_moe": _config("glm4_moe", "Glm4Moe", _ROUTED | _PLAIN_HEADS),
    "deepseek_v3": _config("deepseek_v3", "DeepseekV3", _LATENT),
    "nemotron_h": _config("nemotron_h", "NemotronH", _MAMBA),
}
# From the modules of transformers' MTP layers to those of published checkpoints.
_QWEN_NAMES = {
    "enorm": "mtp.pre_fc_norm_embedding",
    "hnorm": "mtp.pre_fc_norm_hidden",
    "eh_proj": "mtp.fc",
    "e_proj": "mtp.fc_embedding",
    "h_proj": "mtp.fc_hidden",
    "mtp_block": "mtp.layers.0",
    "post_norm": "mtp.norm",
    "hyper_connection_mixer": "mtp.hyper_connection_mixer",
}
_APPENDED_NAMES = {name: f"model.layers.2.{name}" for name in ("enorm", "hnorm", "eh_proj")}
_APPENDED_NAMES |= {"mtp_block": "model.layers.2", "post_norm": "model.layers.2.shared_head.norm"}
_NEMOTRON_NAMES = {name: f"mtp.layers.0.{name}" for name in ("enorm", "hnorm", "eh_proj")}
_NEMOTRON_NAMES |= {"attention": "mtp.layers.0", "experts": "mtp.layers.1"}
_NEMOTRON_NAMES |= {"post_norm": "mtp.layers.1.final_layernorm"}


class _NemotronLayer(torch.nn.Module):
    """transformers has no MTP layer for Nemotron. This joins its blocks as vLLM does."""

    def __init__(self, model):
        super().__init__()
        _, self.attention, self.experts = copy.deepcopy(model.model.layers)
        self.enorm, self.hnorm, self.post_norm = (copy.deepcopy(self.experts.norm) for _ in "ehp")
        width = model.config.hidden_size
        self.eh_proj = torch.nn.Linear(2 * width, width, bias=False)

    def forward(self, embedded, states):
        x = self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(states)], -1))
        causal = torch.full((x.shape[1],) * 2, -torch.inf).triu(1)[None, None]
        return self.post_norm(self.experts(self.attention(x, attention_mask=causal)))


class MtpOracle:
    """A random model of one family with a random MTP layer, written as they are published."""

    def __init__(self, folder, family, **changes):
        self.path, self._family = str(folder), family
        self.model = write_random(folder, FAMILIES[family] | changes)
        if family == "nemotron_h":
            self.drafter = _NemotronLayer(self.model)
        else:
            config = self.model.config
            config.num_mtp_layers, config.mtp_mlp_layer_types = 1, ["sparse"]
            config.mtp_layer_types = (
                getattr(config, "layer_types", None) and config.layer_types[-1:]
            )
            self._mtp = MtpModel(self.model, 1).eval()
            self.drafter = self._mtp.layers[0]
            for module in self.drafter.modules():  # some norms add 1 to their gains
                for name, gain in module.named_parameters(recurse=False):
                    if gain.ndim == 1 and name == "weight":
                        gain.data.fill_(not family.startswith("qwen"))
        randomize(self.drafter)
        edit_tensors(folder, lambda tensors: tensors | self.tensors())

    def save(self):
        """Writes both networks again, as training has left them."""
        config = (Path(self.path) / "config.json").read_text()
        self.model.save_pretrained(self.path)
        (Path(self.path) / "config.json").write_text(config)
        edit_tensors(self.path, lambda tensors: tensors | self.tensors())

    def tensors(self):
        names = _QWEN_NAMES if self._family.startswith("qwen") else _APPENDED_NAMES
        names = _NEMOTRON_NAMES if self._family == "nemotron_h" else names
        found = {}
        for name, tensor in self.drafter.state_dict().items():
            module, _, rest = name.partition(".")
            name = f"{names[module]}.{rest}"
            stack = re.fullmatch(r"(.*\.experts)\.(\w+)_proj", name)
            if not stack or self._family == "qwen4exp":
                found[name] = tensor
                continue
            parts = stack[2].split("_")
            for index, expert in enumerate(tensor):
                for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True):
                    found[f"{stack[1]}.{index}.{part}_proj.weight"] = matrix
        return found

    def states(self, ids):
        """What the MTP layer reads of the model, for ids [batch, length]."""
        body = self.model.model
        return _outputs(body, body, lambda: body(ids, use_cache=False).last_hidden_state)[0]

    def rows(self, ids, states):
        """The layer's next states, and its logits."""

        def run():
            if self._family == "nemotron_h":
                return self.drafter(self.model.get_input_embeddings()(ids), states)
            positions = torch.arange(ids.shape[1]).expand(ids.shape)
            return self._mtp.forward_layer(0, states, positions, None, input_ids=ids)

        following, last = _outputs(self.model.model, self.drafter, run)
        return following, self.model.lm_head(last)

    @torch.no_grad()
    def logits(self, tokens, path):
        """For the token after a path of drafts that follows these tokens."""
        ids, states = torch.tensor([tokens[1:]]), self.states(torch.tensor([tokens[:-1]]))
        following, logits = self.rows(ids, states)
        for token in path:
            ids = torch.cat([ids, torch.tensor([[token]])], 1)
            states = torch.cat([states, following[:, -1:]], 1)
            following, logits = self.rows(ids, states)
        return logits[0, -1].numpy()


def _outputs(body, module, run):
    """The state that a module passes on, and its result. With streams, that is a mixer's input."""
    if not hasattr(body, "hyper_connection_mixer"):
        return (run(),) * 2
    seen = []
    with module.hyper_connection_mixer.register_forward_pre_hook(lambda _, x: seen.extend(x)):
        result = run()
    return seen[0], result


_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    "full_attention": {"rope_type": "proportional", "rope_theta": 300.0}
    | {"partial_rotary_factor": 0.25},
}
GEMMA = _config("gemma4_text", "Gemma4", _SIZES) | {
    "num_hidden_layers": 5,
    "layer_types": [f"{kind}_attention" for kind in ("full", "sliding", "full", "sliding", "full")],
    "num_kv_shared_layers": 2,
    "sliding_window": 12,
    "head_dim": 8,
    "global_head_dim": 16,
    "rope_parameters": _ROPES,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
}


class AssistantOracle:
    """A random Gemma 4 in `path`, and a random assistant in `drafter_path`."""

    def __init__(self, folder, ordered=False, **changes):
        self.path, self.drafter_path = str(folder / "model"), str(folder / "assistant")
        self.model = write_random(self.path, GEMMA | changes)
        text = GEMMA | changes | {"hidden_size": 24, "num_attention_heads": 6}
        text |= {"num_hidden_layers": 2, "num_kv_shared_layers": 2, "architectures": None}
        text |= {"layer_types": GEMMA["layer_types"][-2:], "final_logit_softcapping": None}
        config = {"architectures": ["Gemma4AssistantForCausalLM"], "model_type": "gemma4_assistant"}
        config |= {"text_config": text, "backbone_hidden_size": 32}
        config |= {"use_ordered_embeddings": ordered, "num_centroids": 20}
        self.drafter = write_random(self.drafter_path, config | {"centroid_intermediate_top_k": 3})
        if ordered:
            order = torch.tensor(np.random.RandomState(0).permutation(VOCAB_SIZE))
            self.drafter.masked_embedding.token_ordering.copy_(order)
            edit_tensors(
                self.drafter_path, lambda own: own | {"masked_embedding.token_ordering": order}
            )

    def save(self):
        for network, path in ((self.model, self.path), (self.drafter, self.drafter_path)):
            network.save_pretrained(path)

    def chain(self, ids, drafts):
        """Logits [batch, vocabulary] after ids [batch, length] and all the columns of `drafts`."""
        with torch.no_grad():
            body = self.model.model(ids[:, :-1], use_cache=False, return_shared_kv_states=True)
        kv, state = dict(body.shared_kv_states), body.last_hidden_state[:, -1:]
        # What the window of a row at the newest token's position reaches.
        reach = self.model.config.sliding_window - 1
        kv["sliding_attention"] = tuple(part[:, :, -reach:] for part in kv["sliding_attention"])
        position = torch.tensor([[ids.shape[1] - 1]])
        for token in torch.cat([ids[:, -1:], drafts], 1).T:
            both = torch.cat([self.model.get_input_embeddings()(token[:, None]), state], -1)
            result = self.drafter(inputs_embeds=both, position_ids=position, shared_kv_states=kv)
            state = result.last_hidden_state
        return result.logits[:, 0]

    @torch.no_grad()
    def logits(self, tokens, path):
        logits = self.chain(torch.tensor([tokens]), torch.tensor([path], dtype=torch.long))[0]
        if self.drafter.masked_embedding:  # transformers puts the other tokens just below the rest
            logits[logits == logits.min()] = -torch.inf
        return logits.numpy()


def assert_logits_agree(seen, oracle, most=12):
    """Compares an even sample of what `watch_logits` has seen, with the deepest drafts in it."""
    keys = list(seen)
    sample = [*keys[:: -(-len(keys) // most)], max(keys, key=lambda key: len(key[1]))]
    assert len(sample[-1][1]) >= 2
    for tokens, path in sample:
        np.testing.assert_allclose(seen[tokens, path], oracle.logits(tokens, path), atol=5e-4)


WORDS = 10  # the ids from 2 on
SENTENCE = 20


def sentences(count, seed):
    """A toy language, [count, SENTENCE]. A word is the one before it plus a step that the sentence
    keeps, or plus one if that word is the first of all."""
    rng = torch.Generator().manual_seed(seed)
    word, step = torch.randint(WORDS, (2, count), generator=rng)
    words = []
    for _ in range(SENTENCE):
        words.append(word + 2)
        word = (word + torch.where(word == 0, 1, 1 + step % 3)) % WORDS
    return torch.stack(words, 1)


def learn(network, steps, logits_and_labels):
    """Trains a network in place. The function is given a batch of sentences."""
    optimizer = torch.optim.Adam(network.parameters(), 1e-2)
    for step in range(steps):
        logits, labels = logits_and_labels(sentences(12, step))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits.flatten(0, -2), labels.flatten()).backward()
        optimizer.step()


def teach_model(oracle, steps=60):
    model = oracle.model
    learn(model, steps, lambda ids: (model(ids[:, :-1], use_cache=False).logits, ids[:, 1:]))


def teach_mtp(oracle, steps):
    def guesses(ids):
        with torch.no_grad():
            states = oracle.states(ids[:, :-2])
        return oracle.rows(ids[:, 1:-1], states)[1], ids[:, 2:]

    learn(oracle.drafter, steps, guesses)


def teach_assistant(oracle, steps):
    learn(oracle.drafter, steps, lambda ids: (oracle.chain(ids[:, :9], ids[:, :0]), ids[:, 9]))
