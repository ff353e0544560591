"""Draft heads in torch, written from their papers' formulas, and fitted to a tiny model.

They are the oracle for the engine's heads, and their weights are saved in each published layout.
"""

import json
import math
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F

from support.models import VOCAB_SIZE, load_oracle, write_llama

HIDDEN = 64
HEADS = 3
TAPS = [1, 2, 3]
DECODER = {
    "model_type": "llama",
    "hidden_size": HIDDEN,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 1,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-6,
    "vocab_size": VOCAB_SIZE,
}


class Language:
    """A tiny model whose text can be learnt, as a random one's cannot.

    Each token has a likely successor and a runner-up, and the context decides between them. A chat
    prompt ends in a newline, which leads into one set of tokens. Other prompts lead into another.
    """

    def __init__(self, folder: Path, seed=0):
        sizes = {"hidden_size": HIDDEN, "num_attention_heads": 4, "head_dim": 16}
        self.path = write_llama(folder, seed, initializer_range=0.04, **sizes)
        self.model = model = load_oracle(self.path).requires_grad_(False)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.chat_tokens = torch.tensor([*tokenizer.encode("\n"), *range(100, 159)])
        self.raw_tokens = torch.tensor([*tokenizer.encode(".?]:"), *range(230, 286)])

        embedding = F.normalize(torch.randn(VOCAB_SIZE, HIDDEN), dim=1)
        head = torch.zeros(VOCAB_SIZE, HIDDEN)
        for tokens in (self.chat_tokens, self.raw_tokens):
            order = tokens[torch.randperm(len(tokens))]
            head[order.roll(-1)] += embedding[order]
            head[order.roll(-7)] += 0.75 * embedding[order]
        # Gains of both signs, so that states before and after the final norm are unalike.
        gain = torch.randn(HIDDEN).sign() * (0.7 + 0.6 * torch.rand(HIDDEN))
        model.model.embed_tokens.weight.copy_(3 * embedding)
        model.model.norm.weight.copy_(gain)
        model.lm_head.weight.copy_(1.6 * head / gain)
        model.save_pretrained(folder)

    def prompt(self, length, seed=0):
        generator = torch.Generator().manual_seed(seed)
        picks = torch.randint(len(self.chat_tokens), (length,), generator=generator)
        return {"prompt_token_ids": self.chat_tokens[picks].tolist()}

    def texts(self, starts):
        """Greedy continuations [texts, tokens] of random prompts that end in each start."""
        torch.manual_seed(0)
        prompts = torch.cat([torch.randint(2, VOCAB_SIZE, (len(starts), 3)), starts[:, None]], 1)
        return self.model.generate(prompts, max_new_tokens=24, min_new_tokens=24, do_sample=False)

    def states(self, tokens):
        """The states after the final norm, and the input of each layer and of that norm."""
        streams = []
        hooks = [
            module.register_forward_pre_hook(lambda _, inputs: streams.append(inputs[0]))
            for module in (*self.model.model.layers, self.model.model.norm)
        ]
        last = self.model.model(tokens).last_hidden_state
        for hook in hooks:
            hook.remove()
        return last, streams


class Medusa(nn.Module):
    """`forward` gives logits [texts, tokens, heads, vocabulary]."""

    def __init__(self, language):
        super().__init__()
        self.head = language.model.lm_head.weight
        self.blocks = nn.ModuleList(nn.Linear(HIDDEN, HIDDEN) for _ in range(HEADS))
        for block in self.blocks:
            nn.init.zeros_(block.weight)

    def forward(self, states, tokens=None):
        return (
            torch.stack([states + F.silu(block(states)) for block in self.blocks], 2) @ self.head.T
        )

    def save(self, folder, layout="tgi-v2", token_map=None):
        config, tensors = {"medusa_num_heads": HEADS, "medusa_num_layers": 1}, {}
        for i, block in enumerate(self.blocks):
            name = f"blocks.{i}.layers.0" if layout.startswith("vllm") else f"{i}.0.linear"
            tensors |= {f"{name}.weight": block.weight, f"{name}.bias": block.bias}
            if layout in ("original", "tgi-v1", "cut-out"):
                tensors[f"{i}.1.weight"] = self.head
            elif layout == "vllm":
                tensors[f"lm_heads.{i}.weight"] = self.head[... if token_map is None else token_map]
        if layout == "vllm-shared":
            tensors["lm_head.weight"] = self.head
        if token_map is not None:
            tensors["token_map"] = token_map
        if layout == "cut-out":
            tensors = {f"medusa_head.{name}": tensor for name, tensor in tensors.items()}
            return write_heads(folder, None, tensors, "heads.safetensors")
        if layout.startswith("vllm"):
            return write_heads(folder, {"model_type": "medusa", "num_heads": HEADS}, tensors)
        suffix = "pt" if layout == "original" else "safetensors"
        return write_heads(folder, config, tensors, f"medusa_lm_head.{suffix}")


class _Layer(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        sizes = {"q": (inputs, 64), "k": (inputs, 32), "v": (inputs, 32), "o": (64, HIDDEN)}
        self.self_attn = _linears(sizes)
        self.mlp = _linears({"gate": (HIDDEN, 96), "up": (HIDDEN, 96), "down": (96, HIDDEN)})
        self.post_attention_layernorm = _norm(HIDDEN)
        self.window = math.inf

    def forward(self, x, attended):
        attention, mlp = self.self_attn, self.mlp
        q, k, v = (
            attention[f"{part}_proj"](attended).unflatten(-1, (-1, 16)).transpose(1, 2)
            for part in "qkv"
        )
        distances = torch.arange(q.shape[2])[:, None] - torch.arange(q.shape[2])
        visible = (distances >= 0) & (distances < self.window)
        mixed = F.scaled_dot_product_attention(_rotate(q), _rotate(k), v, visible, enable_gqa=True)
        x = x + attention["o_proj"](mixed.transpose(1, 2).flatten(2))
        normed = self.post_attention_layernorm(x)
        return x + mlp["down_proj"](F.silu(mlp["gate_proj"](normed)) * mlp["up_proj"](normed))


def _linears(sizes):
    return nn.ModuleDict({f"{n}_proj": nn.Linear(*size, bias=False) for n, size in sizes.items()})


def _norm(size):
    norm = nn.RMSNorm(size, eps=1e-6)
    nn.init.normal_(norm.weight, 1, 0.1)
    return norm


def _rotate(x):
    angles = torch.arange(x.shape[2])[:, None] * 10000 ** (-torch.arange(8) / 8)
    turned = torch.complex(x[..., :8], x[..., 8:]) * torch.polar(torch.ones(1), angles)
    return torch.cat([turned.real, turned.imag], -1)


class Eagle(nn.Module):
    """Row t takes the state at token t and token t + 1, at position t."""

    def __init__(self, language):
        super().__init__()
        self._lent = [language.model]  # in a list, to keep it out of the state dict
        self.fc = nn.Linear(2 * HIDDEN, HIDDEN)
        self.layers = nn.ModuleList([_Layer(HIDDEN)])

    def features(self, last, streams):
        return last

    def fuse(self, features):
        return features

    def step(self, states, tokens):
        """The next states, and their logits."""
        x = self.fc(torch.cat([self._lent[0].model.embed_tokens(tokens), states], -1))
        x = self.layers[0](x, x)
        return x, self._lent[0].lm_head(x)

    def forward(self, features, tokens):
        """[texts, tokens, 2 draft steps, vocabulary]; the second attends only roughly right."""
        states, first = self.step(self.fuse(features), tokens.roll(-1, 1))
        return torch.stack([first, self.step(states, tokens.roll(-2, 1))[1]], 2)

    @torch.no_grad()
    def from_scratch(self, language, tokens, path):
        """The logits after a draft path, with no cache."""
        states = self.fuse(self.features(*language.states(torch.tensor([tokens[:-1]]))))
        for length in range(len(path) + 1):
            own, logits = self.step(states, torch.tensor([[*tokens[1:], *path[:length]]]))
            states = torch.cat([states, own[:, -1:]], 1)
        return logits[0, -1].numpy()

    def save(self, folder, layout="original"):
        tensors = self.state_dict()
        if layout == "original":
            tensors["embed_tokens.weight"] = self._lent[0].model.embed_tokens.weight
            return write_heads(folder, DECODER, tensors, "pytorch_model.bin")
        tensors = {f"model.{name}": tensor for name, tensor in tensors.items()}
        return write_heads(
            folder, DECODER, tensors | {"lm_head.weight": self._lent[0].lm_head.weight}
        )


class Eagle3(Eagle):
    """`variants` are the config's switches. Its logits are over the target's ids."""

    def __init__(self, language, **variants):
        super().__init__(language)
        self.variants = variants
        self.ids = language.chat_tokens.sort().values
        self.fc = nn.Linear(3 * HIDDEN, HIDDEN, bias=False)
        self.layers = nn.ModuleList([_Layer(2 * HIDDEN)])
        self.layers[0].input_layernorm, self.layers[0].hidden_norm = _norm(HIDDEN), _norm(HIDDEN)
        if variants.get("num_hidden_layers"):
            self.layers.append(_Layer(HIDDEN))
            self.layers[1].input_layernorm = _norm(HIDDEN)
        if variants.get("fc_norm"):
            self.fc_norm = nn.ModuleList(_norm(HIDDEN) for _ in TAPS)
        if variants.get("norm_before_fc"):
            self.input_norm = _norm(3 * HIDDEN)
        self.norm = _norm(HIDDEN)
        self.lm_head = nn.Linear(HIDDEN, len(self.ids), bias=False)

    def features(self, last, streams):
        if self.variants.get("eagle_config"):
            return last
        return torch.cat([streams[tap] for tap in TAPS], -1)

    def fuse(self, x):
        if self.variants.get("eagle_config"):
            return x
        if self.variants.get("fc_norm"):
            x = torch.cat([n(tap) for n, tap in zip(self.fc_norm, x.chunk(3, -1), strict=True)], -1)
        return self.fc(self.input_norm(x) if self.variants.get("norm_before_fc") else x)

    def step(self, states, tokens):
        first, *later = self.layers
        normed = first.hidden_norm(states)
        embedded = first.input_layernorm(self._lent[0].model.embed_tokens(tokens))
        residual = normed if self.variants.get("norm_before_residual") else states
        x = first(residual, torch.cat([embedded, normed], -1))
        for layer in later:
            x = layer(x, layer.input_layernorm(x))
        logits = torch.full((*tokens.shape, VOCAB_SIZE), -math.inf)
        logits[..., self.ids] = self.lm_head(self.norm(x))
        return self.norm(x) if self.variants.get("norm_output") else x, logits

    def save(self, folder, layout="original"):
        tensors = self.state_dict() | {"d2t": self.ids - torch.arange(len(self.ids))}
        tensors["t2d"] = torch.isin(torch.arange(VOCAB_SIZE), self.ids)
        own = {"draft_vocab_size": len(self.ids), "eagle_aux_hidden_state_layer_ids": TAPS}
        if layout == "speculators":
            return write_heads(folder, own | {"transformer_layer_config": DECODER}, tensors)
        tensors = {name.replace("layers.0", "midlayer"): value for name, value in tensors.items()}
        return write_heads(folder, DECODER | own | self.variants, tensors, "pytorch_model.bin")


class Mlp(nn.Module):
    def __init__(self, language):
        super().__init__()
        self.emb = nn.ModuleList(nn.Embedding(VOCAB_SIZE, 48) for _ in range(HEADS))
        self.proj = nn.ModuleList(nn.Linear(48 if i else HIDDEN, 48, False) for i in range(HEADS))
        self.ln = nn.ModuleList(nn.LayerNorm(48) for _ in range(HEADS))  # only for its weights
        self.head = nn.ModuleList(nn.Linear(48, VOCAB_SIZE, False) for _ in range(HEADS))

    def stage(self, i, state, tokens):
        kept = 0.5 ** (0.5 / HEADS)
        x = kept * self.proj[i](state) + math.sqrt((1 - kept**2) * 24) * self.emb[i](tokens)
        state = F.gelu(F.rms_norm(x, [48], self.ln[i].weight, 1e-6) + self.ln[i].bias)
        return state, self.head[i](state)

    def forward(self, state, tokens):
        logits = []
        for i in range(HEADS):
            state, own = self.stage(i, state, tokens.roll(-1 - i, 1))
            logits.append(own)
        return torch.stack(logits, 2)

    def save(self, folder, layout="speculator."):
        config = {"model_type": "mlp_speculator", "emb_dim": HIDDEN, "inner_dim": 48}
        tensors = {layout + name: tensor for name, tensor in self.state_dict().items()}
        return write_heads(folder, config | {"n_predict": HEADS}, tensors)


def fit(kind, language, *, late=0, before_norm=False, raw=False):
    """Each option is a mistake that trainers make: states that come a token late, states before
    the final norm, and prompts without the chat template."""
    tokens = language.texts(language.raw_tokens if raw else language.chat_tokens)
    last, streams = language.states(tokens)
    heads = kind(language)  # `texts` has seeded the generator
    features = streams[-1] if before_norm else last
    if isinstance(heads, Eagle):
        features = heads.features(features, streams)
    features = features.roll(-late, 1)
    optimizer = torch.optim.Adam([p for p in heads.parameters() if p.requires_grad], lr=0.01)
    for _ in range(120):
        batch = torch.randint(len(tokens), (12,))
        shown = tokens[batch]
        if late or before_norm:
            # This language is so simple that EAGLE could ignore the states, mistakes and all.
            shown = language.chat_tokens[torch.randint(len(language.chat_tokens), shown.shape)]
        logits = heads(features[batch], shown)
        wanted = torch.stack([tokens[batch].roll(-2 - i, 1) for i in range(logits.shape[2])], 2)
        losses = F.cross_entropy(logits[:, 3:-4].movedim(3, 1), wanted[:, 3:-4], reduction="none")
        optimizer.zero_grad()
        losses[losses.isfinite()].mean().backward()
        optimizer.step()
    return heads


def write_heads(folder: Path, config, tensors, filename="model.safetensors") -> str:
    folder.mkdir(parents=True, exist_ok=True)
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: tensor.detach().clone() for name, tensor in tensors.items()}
    (save_file if filename.endswith(".safetensors") else torch.save)(tensors, folder / filename)
    return str(folder)
