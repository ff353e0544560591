"""DFlash: a small decoder that guesses a whole block of tokens in one pass.

Its context is not computed from tokens. Each layer projects the target's states to keys and values,
and only those are cached. The block is the newest token and then masks, whose rows see the context
and, in most layers, each other. DFlash2 and DSpark are the same decoder, with the
parts in chainers.py.
"""

from functools import partial

import numpy as np

from forerun.backends.cache_spec import CacheSpec, ConvState, KvShape
from forerun.backends.ops import Attention, Convolution, Linear, Matrix, Norm, Ops, Rotary, Tensor
from forerun.checkpoints.heads import HeadsCheckpoint
from forerun.checkpoints.tokenizer import Tokenizer
from forerun.errors import ModelError
from forerun.models.architectures.gemma2 import Gemma2
from forerun.models.blocks import (
    MOST_TAPS,
    Block,
    GatedMlp,
    PreNormLayer,
    SelfAttention,
    kv_shape_from,
    window_of,
)
from forerun.models.heads.chainers import CandidateSelector, ConfidenceHead, MarkovHead
from forerun.models.heads.heads_reader import HeadsReader
from forerun.models.heads.network import Heads
from forerun.models.model import Model, ModelConfig
from forerun.models.rotary import context_length, ignore_sections, rotary_from
from forerun.models.unread import check_unread_keys

_NAMES = {"dflash": "DFlash", "dflash2": "DFlash2", "dspark": "DSpark"}
_LARGEST_BLOCK = 32
_HARMLESS_KEYS = {
    # The tensors show these, or the checkpoint's reader has translated them.
    *("vocab_size", "draft_vocab_size", "tie_word_embeddings", "target_hidden_size"),
    *("markov_rank", "enable_confidence_head", "confidence_head_with_markov"),
    *("aux_hidden_state_layer_ids", "sliding_window_non_causal", "rope_is_neox_style"),
    # Notes of training, and keys copied from the model's config.
    *("speculators_config", "speculators_model_type", "confidence_head_alpha", "num_anchors"),
    *("max_anchors", "max_window_layers"),
}


class DFlash(Heads):
    """The decoder of a DFlash, DFlash2 or DSpark drafter, and its LM head. It has no stages."""

    stages = ()
    depth: int
    max_length: int
    kv_shape: KvShape

    def __init__(self, method: str, config: ModelConfig, weights: HeadsReader) -> None:
        base = weights.base
        config.allow_only("projector_type", "dspark")
        config.allow_only("attention_mode", "gqa")
        config.allow_only("attention_value_scale", 1)
        ignore_sections(config)
        self.method = method
        self.width = width = config.size("hidden_size")
        self.max_length = context_length(config.with_defaults(max_position_embeddings=32768))
        self.rows = config.size("block_size", 16, low=2, high=_LARGEST_BLOCK)
        # A row guesses its own token, which the first knows already, or else the one after it.
        self.first_guess = 0 if config.flag("sample_from_anchor", method == "dspark") else 1
        self.depth = self.rows - self.first_guess
        self.description = f"{_NAMES[method]}, {self.depth} tokens a pass"

        self._taps = _taps(config, base)
        self.aux_layers = tuple(sorted(set(self._taps)))
        self._fc = weights.linear("fc", width, len(self._taps) * base.hidden_size)
        norm = partial(_norm, config, weights)
        self._context_norm = norm("hidden_norm", width)
        self._read_layers(config, weights)
        self._final_norm = norm("norm", width)
        self._read_tables(config, weights)

        self.markov = self.selector = self.confidence = None
        if method == "dflash2":
            self.selector = CandidateSelector(config, weights)
        if weights.prefix("markov_head.") or config.values.get("markov_rank"):
            self.markov = MarkovHead(config, weights, self.token_map)
        if weights.prefix("confidence_head."):
            self.confidence = ConfidenceHead(weights, width, self.markov)

    @property
    def lm_heads(self) -> set[Matrix]:
        return {self.lm_head.matrix}

    def store_context(self, ops: Ops, *states: Tensor) -> Tensor:
        """Caches the keys and values of tokens, from the target's states at `aux_layers`."""
        joined = ops.concatenate(*(states[self.aux_layers.index(tap)] for tap in self._taps))
        x = ops.norm(ops.linear(joined, self._fc), self._context_norm)
        for layer, own in enumerate(self._attentions):
            assert own.head_norms and own.rotary
            keys, values = ops.linears(x, *own.inputs[1:])
            keys = ops.rotate(ops.norm(keys, own.head_norms[1]), own.rotary)
            # Only `attend` stores KV. With a window of one row it does next to nothing else.
            stored = ops.attend(keys, keys, values, Attention(layer, 1.0, window=1))
        return stored

    def embed(self, ops: Ops) -> Tensor:
        return ops.scale(ops.embed(self.embedding), self._embedding_scale)

    def decode(self, ops: Ops, x: Tensor) -> Tensor:
        """Turns the embeddings of whole blocks into the states that `logits` reads."""
        for layer in self._layers:
            x = layer(ops, x)
        return ops.norm(x, self._final_norm)

    def logits(self, ops: Ops, x: Tensor) -> Tensor:
        logits = ops.linear(x, self.lm_head)
        if self._softcap:
            capped = ops.activate(ops.scale(logits, self._logit_scale / self._softcap), "tanh")
            return ops.scale(capped, self._softcap)
        return logits if self._logit_scale == 1 else ops.scale(logits, self._logit_scale)

    def _read_layers(self, config: ModelConfig, weights: HeadsReader) -> None:
        self.kv_shape = shape = kv_shape_from(config)
        rotary, norm = rotary_from(config, shape.head_dim), partial(_norm, config, weights)
        self.cache_spec = CacheSpec.uniform(shape)
        self._attentions = [
            _attention(config, weights, layer, rotary) for layer in range(shape.layers)
        ]
        self._layers = []
        for layer, attention in enumerate(self._attentions):
            name = f"layers.{layer}"
            parts: list[Block] = [attention, GatedMlp(config, weights, f"{name}.mlp")]
            if self.method == "dflash2":
                parts = [
                    convolved := _Convolved(config, weights, f"{name}.attention_conv", parts[0]),
                    _Convolved(config, weights, f"{name}.mlp_conv", parts[1]),
                ]
                self.cache_spec = CacheSpec(self.cache_spec.kv, convolved.states)
            before = (f"{name}.input_layernorm", f"{name}.post_attention_layernorm")
            norms = [norm(own, self.width) for own in before]
            self._layers.append(PreNormLayer(norms[0], parts[0], norms[1], parts[1]))

    def _read_tables(self, config: ModelConfig, weights: HeadsReader) -> None:
        base, width = weights.base, self.width
        has_embedding = weights.has("embed_tokens.weight") or base.embedding.inputs != width
        if has_embedding and config.flag("has_embed_tokens", True):
            self.embedding = weights.token_table("embed_tokens", width)
        else:
            weights.ignore("embed_tokens.weight")
            self.embedding = weights.borrow(base.embedding)
        usual = width**0.5 if isinstance(base, Gemma2) else 1.0  # as every Gemma does
        self._embedding_scale = config.number("input_embedding_scale", usual)
        self.mask_token = config.size("mask_token_id", low=0)
        if self.mask_token >= self.embedding.outputs:
            raise ModelError(
                f"{config.name} masks with token {self.mask_token}, and this model has only "
                f"{self.embedding.outputs} tokens; use a drafter that was made for it."
            )

        self.token_map = weights.token_map()
        has_head = weights.has("lm_head.weight") or base.head.matrix.inputs != width
        if has_head or self.token_map is not None:
            self.lm_head: Linear = weights.projection("lm_head", width, self.token_map)
        else:
            self.lm_head = weights.borrow_head()
        self._logit_scale = config.number("output_multiplier", 1.0)
        self._softcap = config.number("final_logit_softcapping", 0.0, low=0)


class _Convolved:
    """DFlash2's sublayer, whose input and output are each convolved over the block's earlier rows.
    A tap is a stored weight for each value, plus one for each group that the row computes."""

    def __init__(self, config: ModelConfig, weights: HeadsReader, name: str, inner: Block) -> None:
        width, group = config.size("hidden_size"), config.size("conv_group_size", 16)
        taps = config.size("conv_kernel_size", 2, high=MOST_TAPS)
        if width % group:
            raise ModelError(f"{config.name} is {width} wide, no multiple of its conv_group_size.")
        self._inner = inner
        self._widths = [width // group] * (2 * taps)
        self._projection = weights.linear(f"{name}.kernel_projection", sum(self._widths), width)
        # A stored kernel starts at the row itself, and a `Convolution` ends there. It needs a row
        # before that, so a single tap is padded.
        length = max(taps, 2)
        kernels = weights.vector(f"{name}.base_kernel", 2, taps, width)
        kernels = np.pad(kernels, [(0, 0), (0, length - taps), (0, 0)])[:, ::-1]
        self._stored = [Convolution(0, np.ascontiguousarray(kernel)) for kernel in kernels]
        picks = np.eye(length, dtype=np.float32)[::-1][1:taps]
        self._shifts = [Convolution(0, np.tile(pick[:, None], width)) for pick in picks]
        # Each block starts from zeros and saves nothing, so all convolutions can name one state.
        self.states: tuple[ConvState] = (self._stored[0].state,)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        computed = ops.split(ops.linear(x, self._projection), *self._widths)
        half = len(computed) // 2
        x = self._inner(ops, self._convolve(ops, x, self._stored[0], computed[:half]))
        return self._convolve(ops, x, self._stored[1], computed[half:])

    def _convolve(self, ops: Ops, x: Tensor, stored: Convolution, taps: list[Tensor]) -> Tensor:
        total = ops.convolve(x, stored)
        earlier = (ops.convolve(x, shift) for shift in self._shifts)
        for tap, rows in zip(taps, [x, *earlier], strict=True):
            total = ops.add(total, ops.gate(tap, rows, "identity"))
        return total


def read_dflash(
    checkpoint: HeadsCheckpoint, base: Model, tokenizer: Tokenizer, check_keys: bool = False
) -> tuple[DFlash, HeadsReader]:
    """Checks every tensor and setting against the target `base`, and reads no matrix."""
    repository = checkpoint.repository
    known = len(tokenizer.vocabulary)
    weights = HeadsReader(repository.name, checkpoint.tensors, base, known, checkpoint.scheme)
    place = "metadata" if repository.gguf else "config.json"
    config = ModelConfig(repository.name, checkpoint.config, place)
    network = DFlash(checkpoint.method, config, weights)
    weights.check_all_used(_NAMES[network.method])
    if check_keys:
        check_unread_keys(config, _HARMLESS_KEYS)
    return network, weights


def _attention(
    config: ModelConfig, weights: HeadsReader, layer: int, rotary: Rotary
) -> SelfAttention:
    config.ignore("sliding_window")
    window = window_of(config, layer, config.flag("use_sliding_window", False))
    attention = Attention(
        layer,
        rotary.head_dim**-0.5,
        window,
        causal=config.flag("is_causal", bool(window)),
        window_from_start=config.flag("window_from_start", False) and bool(window),
    )
    name, norm = f"layers.{layer}.self_attn", partial(_norm, config, weights)
    return SelfAttention(config, weights, name, layer, rotary, attention=attention, head_norm=norm)


def _norm(config: ModelConfig, weights: HeadsReader, name: str, size: int) -> Norm:
    return weights.rms_norm(name, size, config.number("rms_norm_eps", 1e-6))


def _taps(config: ModelConfig, base: Model) -> list[int]:
    """The target's layers whose inputs are read, in the order in which they are joined."""
    layers, outputs = len(base.layers), config.items("target_layer_ids", int)
    if (expected := config.size("num_target_layers", layers)) != layers:
        raise ModelError(
            f"{config.name} was made for a model of {expected} layers, and this one has {layers}; "
            "use a drafter that was made for it."
        )
    if not outputs or min(outputs) < -1 or max(outputs) >= layers:
        raise ModelError(
            f"{config.name} reads the outputs of layers {outputs!r:.60}, and this model has layers "
            f"0 to {layers - 1}; use a drafter that was made for it."
        )
    if getattr(base, "width", base.hidden_size) != base.hidden_size:
        raise ModelError(
            f"{config.name} reads the states between layers, and this model's are several streams; "
            "use another drafter."
        )
    return [layer + 1 for layer in outputs]
