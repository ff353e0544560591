"""EAGLE: a small decoder whose row pairs the state at token t with token t + 1, and guesses t + 2.

That row lies at position t + 1, where the original has it at t. Rotary attention sees only
distances, so the results are the same, and a KV block depends on no token after it.
"""

from functools import partial

from forerun.backends.cache_spec import KvShape
from forerun.backends.ops import Attention, Matrix, Norm, Ops, Tensor
from forerun.errors import ModelError
from forerun.models.blocks import GatedMlp, SelfAttention, kv_shape_from, window_of
from forerun.models.heads.heads_reader import HeadsReader
from forerun.models.heads.network import DraftStage, Heads
from forerun.models.model import ModelConfig, streams_of
from forerun.models.rotary import rotary_from

_AUX_LAYERS_KEY = "eagle_aux_hidden_state_layer_ids"


class _Layer:
    """A Llama layer whose attention input, which the caller prepares, may be of any width."""

    def __init__(
        self, config: ModelConfig, weights: HeadsReader, name: str, index: int, inputs: int
    ) -> None:
        head_dim, own = kv_shape_from(config).head_dim, f"{name}.self_attn"
        # Heads for Qwen2 have biases, and those for Qwen3 norms, that a Llama config cannot show.
        has_biases = any(weights.has(f"{own}.{part}_proj.bias") for part in "qkv")
        has_norms = any(weights.has(f"{own}.{part}_norm.weight") for part in "qk")
        self.attention = SelfAttention(
            config,
            weights,
            own,
            index,
            rotary_from(config, head_dim),
            attention=Attention(index, head_dim**-0.5, _window(config, index), first_position=1),
            input_bias=has_biases and not weights.has(f"{own}.o_proj.bias"),
            head_norm=partial(_norm, config, weights) if has_norms else None,
            input_width=inputs,
        )
        self.mlp_norm = _norm(config, weights, f"{name}.post_attention_layernorm")
        self.mlp = GatedMlp(config, weights, f"{name}.mlp")

    def __call__(self, ops: Ops, x: Tensor, attended: Tensor) -> Tensor:
        x = ops.add(x, self.attention(ops, attended))
        return ops.add(x, self.mlp(ops, ops.norm(x, self.mlp_norm)))


def _window(config: ModelConfig, layer: int) -> int:
    """A layer's sliding window, or 0. Many configs copy their model's window, and switch it off."""
    config.ignore("sliding_window")
    return window_of(config, layer, config.flag("use_sliding_window", False))


def _norm(config: ModelConfig, weights: HeadsReader, name: str, size: int | None = None) -> Norm:
    size = size or config.size("hidden_size")
    return weights.rms_norm(name, size, config.number("rms_norm_eps", 1e-6))


class Eagle(Heads, DraftStage):
    """EAGLE 1 and 2, which differ only in their trees. One stage serves every depth."""

    method = "eagle"
    embedding: Matrix
    kv_shape: KvShape
    max_length: int

    def __init__(self, config: ModelConfig, weights: HeadsReader) -> None:
        prefix = weights.prefix("model.")
        self.width = hidden = weights.base.hidden_size
        self._fc = weights.linear(f"{prefix}fc", hidden, 2 * hidden, config.flag("bias", True))
        config = config.with_values(hidden_size=hidden)
        self._read_decoder(config, weights, prefix, f"{prefix}layers.0", hidden)
        self.token_map = weights.token_map()
        if weights.has("lm_head.weight") or self.token_map is not None:
            self.lm_head = weights.projection("lm_head", hidden, self.token_map)
        else:
            self.lm_head = weights.borrow_head()
        self.description = "EAGLE heads"

    def step(self, ops: Ops, x: Tensor) -> Tensor:
        x = ops.linear(ops.concatenate(ops.embed(self.embedding), x), self._fc)
        return self._later_layers(ops, self._first(ops, x, x))

    def _read_decoder(
        self, config: ModelConfig, weights: HeadsReader, prefix: str, first: str, inputs: int
    ) -> None:
        config = config.with_defaults(num_hidden_layers=1)
        config.ignore("qkv_bias", "use_qk_norm")  # the tensors show these
        self.stages = [self]
        self.kv_shape = kv_shape_from(config)
        table, lent = f"{prefix}embed_tokens", weights.base.embedding
        if weights.has(f"{table}.weight") or lent.inputs != self.width:
            self.embedding = weights.token_table(table, self.width)
        else:
            self.embedding = weights.borrow(lent)
        self._first = _Layer(config, weights, first, 0, inputs)
        self._later = []
        for index in range(1, self.kv_shape.layers):
            name = f"{prefix}layers.{index}"
            norm = _norm(config, weights, f"{name}.input_layernorm")
            self._later.append((norm, _Layer(config, weights, name, index, self.width)))
        self.max_length = config.size("max_position_embeddings", 2048)

    def _later_layers(self, ops: Ops, x: Tensor) -> Tensor:
        for norm, layer in self._later:
            x = layer(ops, x, ops.norm(x, norm))
        return x


class Eagle3(Eagle):
    """EAGLE-3, which reads several of the target's layers and has an LM head of its own."""

    method = "eagle3"

    def __init__(self, config: ModelConfig, weights: HeadsReader) -> None:
        # The speculators layout nests the decoder's config. The original's is flat.
        is_nested = "transformer_layer_config" in config.values
        decoder = config.section("transformer_layer_config") if is_nested else config
        self.width = hidden = decoder.size("hidden_size")
        prefix = weights.prefix("model.")
        self._read_fusion(config, decoder, weights, prefix)

        has_midlayer = weights.prefix(f"{prefix}midlayer.")
        first = prefix + ("midlayer" if has_midlayer else "layers.0")
        self._read_decoder(decoder, weights, prefix, first, 2 * hidden)
        self._token_norm = _norm(decoder, weights, f"{first}.input_layernorm")
        self._state_norm = _norm(decoder, weights, f"{first}.hidden_norm")
        self._final_norm = _norm(decoder, weights, f"{prefix}norm")
        self._norms_residual = config.flag("norm_before_residual", False)
        self._norms_output = config.flag("norm_output", False)
        self.token_map = weights.token_map()
        self.lm_head = weights.projection("lm_head", hidden, self.token_map)
        layout = "speculators" if is_nested else "original"
        self.description = f"EAGLE-3 heads in the {layout} layout"

    def read_target(self, ops: Ops, *states: Tensor) -> Tensor:
        if not self.aux_layers:
            return states[0]
        x = ops.concatenate(
            *(map(ops.norm, states, self._tap_norms) if self._tap_norms else states)
        )
        return ops.linear(ops.norm(x, self._joint_norm) if self._joint_norm else x, self._fc)

    def step(self, ops: Ops, x: Tensor) -> Tensor:
        normed = ops.norm(x, self._state_norm)
        both = ops.concatenate(ops.norm(ops.embed(self.embedding), self._token_norm), normed)
        x = self._later_layers(ops, self._first(ops, normed if self._norms_residual else x, both))
        return ops.norm(x, self._final_norm) if self._norms_output else x

    def finish(self, ops: Ops, x: Tensor) -> Tensor:
        return x if self._norms_output else ops.norm(x, self._final_norm)

    def _read_fusion(
        self, config: ModelConfig, decoder: ModelConfig, weights: HeadsReader, prefix: str
    ) -> None:
        state_width = weights.base.hidden_size
        if not config.section("eagle_config").flag("use_aux_hidden_state", True):
            config.ignore(_AUX_LAYERS_KEY, "eagle_config", "fc_norm", "norm_before_fc")
            weights.ignore(f"{prefix}fc.weight")  # its writers keep the layer, and skip it
            if self.width != state_width:
                raise ModelError(
                    f"{config.name} reads states of size {self.width}, and this model's are of "
                    f"size {state_width}; use heads that were made for it."
                )
            return
        if streams_of(weights.base) > 1:
            raise ModelError(
                f"{config.name} reads the states between layers, and this model's are wider than "
                "its last state; use another drafter."
            )
        self.aux_layers = _taps(config, len(weights.base.layers))
        count = len(self.aux_layers)
        self._fc = weights.linear(f"{prefix}fc", self.width, count * state_width)
        self._tap_norms = [
            _norm(decoder, weights, f"{prefix}fc_norm.{at}", state_width)
            for at in range(count if config.flag("fc_norm", False) else 0)
        ]
        self._joint_norm = None
        if config.flag("norm_before_fc", False):
            self._joint_norm = _norm(decoder, weights, f"{prefix}input_norm", count * state_width)


def _taps(config: ModelConfig, layers: int) -> tuple[int, ...]:
    """The layers whose inputs the heads read, where `layers` stands for the final norm.

    At the top of a config the ids are those. Inside eagle_config, where SpecForge writes them,
    they name the layers whose outputs are read, and so are one less.
    """
    outer, inner = config.raw(_AUX_LAYERS_KEY), config.section("eagle_config").raw(_AUX_LAYERS_KEY)
    named, shift = (inner, 1) if inner and not outer else (outer or [2, layers // 2, layers - 3], 0)
    fits = isinstance(named, list) and all(
        type(layer) is int and 0 <= layer <= layers - shift for layer in named
    )
    if not fits or len(set(named)) < len(named):
        side = "outputs" if shift else "inputs"
        raise ModelError(
            f"{config.name} reads the {side} of layers {named!r:.60}, which must be "
            f"distinct layers among this model's {layers}; use heads that were made for it, or "
            f"correct {_AUX_LAYERS_KEY}."
        )
    return tuple(sorted(layer + shift for layer in named))
