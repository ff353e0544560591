"""Multi-token prediction (MTP): one more layer of the model's own kind, trained with it.

Its row joins the model's last state at token t with the embedding of token t + 1, and the model's
LM head makes a guess at t + 2 of the result. Deeper drafts run the same layer on its own output.
As in EAGLE the row lies at position t + 1, so that a KV block depends on no token after it.
"""

import copy
from dataclasses import replace
from functools import reduce
from typing import Any, Generic, TypeVar

from forerun.backends.graph import Graph, Step, trace
from forerun.backends.ops import Attention, Matrix, Ops, Tensor
from forerun.errors import ModelError
from forerun.models.architectures.deepseek_v3 import DeepseekMoe
from forerun.models.architectures.llama import Llama
from forerun.models.architectures.nemotron_h import NemotronH
from forerun.models.architectures.qwen3_5 import Qwen35
from forerun.models.architectures.qwen4 import Qwen4, StreamMixer
from forerun.models.blocks import Block
from forerun.models.heads.heads_reader import HeadsReader
from forerun.models.heads.network import DraftStage, Heads
from forerun.models.model import Model, ModelConfig

Family = TypeVar("Family", bound=Llama)

_FIRST_LAYER = "mtp.layers.0"


class Mtp(Heads, DraftStage, Generic[Family]):
    """What the families' MTP layers share. `model` is the target's architecture over the layer's
    tensors, so the layer is read by the code that reads the target's own."""

    method = "mtp"
    description = "an MTP layer"
    embedding: Matrix

    def __init__(self, base: Family, weights: HeadsReader) -> None:
        for key in ("mtp_use_dedicated_embeddings", "mtp_hidden_states_first"):
            base.config.allow_only(key, False)
        base.config.section("mtp").allow_only("mtp_use_hidden_state_from_layer")
        self.model = model = copy.copy(base)
        model.weights, self._weights = weights, weights
        self.stages, self.width = [self], base.hidden_size
        self.kv_shape = replace(base.kv_shape, layers=1)
        self.embedding, self.lm_head = weights.borrow(base.embedding), weights.borrow_head()

        # DeepSeek and GLM store the layer after the model's own. Any further ones go unused.
        is_appended = not weights.prefix("mtp.")
        self._name = name = f"model.layers.{len(base.layers)}" if is_appended else _FIRST_LAYER
        weights.ignore_under(f"{name}.embed_tokens.", f"{name}.shared_head.head.")  # copies
        self._is_nested = not weights.prefix("mtp.fc", "mtp.pre_fc_norm")
        self._token_norm = model.read_norm(self._part("pre_fc_norm_embedding", "enorm"), self.width)
        self.read_join()
        blocks = self.read_blocks()
        self.read_end()
        graph = trace(lambda ops, x: [reduce(lambda x, block: block(ops, x), blocks, x)], 1)
        self._layer = Graph(list(map(self.adapted, graph.steps)), graph.outputs)

    def read_join(self) -> None:
        self._state_norm = self.model.read_norm(
            self._part("pre_fc_norm_hidden", "hnorm"), self.width
        )
        self._weights.mark_sensitive(name := self._part("fc", "eh_proj"))
        self._join = self._weights.linear(name, self.width, 2 * self.width)

    def read_blocks(self) -> list[Block]:
        raise NotImplementedError

    def read_end(self) -> None:
        self._final_norm = self.model.read_norm(self._part("norm", "shared_head.norm"), self.width)

    def adapted(self, step: Step) -> Step:
        """A step of the layer, for rows that start at position 1."""
        arguments = (
            replace(own, first_position=1) if isinstance(own, Attention) else own
            for own in step.arguments
        )
        return step._replace(arguments=tuple(arguments))

    def step(self, ops: Ops, x: Tensor) -> Tensor:
        return self.advance(ops, ops.embed(self.embedding), x)

    def advance(self, ops: Ops, embedded: Tensor, x: Tensor) -> Tensor:
        """`step`, for rows whose tokens have been looked up."""
        both = ops.norm(embedded, self._token_norm), ops.norm(x, self._state_norm)
        [x] = self._layer.run(None, ops, ops.linear(ops.concatenate(*both), self._join))
        return ops.norm(x, self._final_norm)

    def _part(self, beside: str, within: str) -> str:
        """A module's name. Qwen's checkpoints have it beside the layer, and others' within."""
        return f"{self._name}.{within}" if self._is_nested else f"mtp.{beside}"

    def _read_one_layer(self, **settings: Any) -> list[Block]:
        """Reads the layer as the first of a model with these settings."""
        self.model.config = self.model.config.with_values(num_hidden_layers=1, **settings)
        self.model.kv_shape = replace(self.model.kv_shape, layers=1)
        self._ignore_layers_from(1)
        return [self.model.read_layer(self._name, 0)]

    def _ignore_layers_from(self, count: int) -> None:
        stem, _, first = self._name.rpartition(".")
        for match in self._weights.matches(rf"{stem}\.(\d+)\..*"):
            if int(match[1]) >= int(first) + count:
                self._weights.ignore(match[0])

    @property
    def _is_dense(self) -> bool:
        return not self._weights.has_matrix(f"{self._name}.mlp.gate")


class QwenMtp(Mtp[Qwen35]):
    """The MTP layer of Qwen3-Next and Qwen3.5, which attends."""

    def read_blocks(self) -> list[Block]:
        return self._read_one_layer(
            layer_types=["full_attention"],
            decoder_sparse_step=1,
            mlp_only_layers=[0] if self._is_dense else [],
        )


class DeepseekMtp(Mtp[DeepseekMoe]):
    """The MTP layer of DeepSeek-V3 and GLM."""

    def read_blocks(self) -> list[Block]:
        return self._read_one_layer(
            first_k_dense_replace=int(self._is_dense), mlp_layer_types=None, layer_types=None
        )


class NemotronMtp(Mtp[NemotronH]):
    """The MTP layer of Nemotron, whose blocks count as layers: attention, and then an MLP."""

    def read_blocks(self) -> list[Block]:
        has_experts = self._weights.has_matrix("mtp.layers.1.mixer.gate")
        self.model.kinds = ["attention", "moe" if has_experts else "mlp"]
        # A second MTP layer has a projection of its own. A third block of this one has none.
        if self._weights.has_matrix("mtp.layers.2.eh_proj"):
            self._ignore_layers_from(2)
        return [self.model.read_layer(f"mtp.layers.{at}", at) for at in range(2)]

    def read_end(self) -> None:
        name = "mtp.layers.1.final_layernorm" if self._is_nested else "mtp.norm"
        self._final_norm = self.model.read_norm(name, self.width)


class Qwen4Mtp(Mtp[Qwen4]):
    """The MTP layer of Qwen4, which takes and passes on the residual streams before their mixer."""

    def read_join(self) -> None:
        model, weights, hidden = self.model, self._weights, self.width
        self.width, self.aux_layers = model.width, (len(model.layers),)
        self._state_norm = model.read_stream_norm("mtp.pre_fc_norm_hidden")
        weights.mark_sensitive("mtp.fc", "mtp.fc_embedding", "mtp.fc_hidden")
        self._token_part = None
        if weights.has_matrix("mtp.fc"):  # GGUF's converter joins the two
            self._join = weights.linear("mtp.fc", hidden, 2 * hidden)
        else:
            self._token_part = weights.linear("mtp.fc_embedding", hidden, hidden)
            self._join = weights.linear("mtp.fc_hidden", hidden, hidden)

    def read_blocks(self) -> list[Block]:
        self.model.ngram_layers = set()
        return self._read_one_layer(layer_types=["full_attention"])

    def read_end(self) -> None:
        self._mixer = StreamMixer(self.model, "mtp.hyper_connection_mixer")

    def adapted(self, step: Step) -> Step:
        """The indexer's mean of its last few keys becomes attention with equal scores. That keeps
        KV where a convolution keeps a state, so rows can be taken back and shared like any."""
        if step.operation == "convolve":
            keys, mean = step.arguments
            count, size = mean.weights.shape
            evenly = Attention(layer=2, scale=0.0, window=count, heads=(1, size))
            step = Step("attend", (keys, keys, None, evenly), step.results)
        return super().adapted(step)

    def read_target(self, ops: Ops, *states: Tensor) -> Tensor:
        """Training stores each stream as a state of its own."""
        return ops.concatenate(*states)

    def advance(self, ops: Ops, embedded: Tensor, x: Tensor) -> Tensor:
        token = ops.norm(embedded, self._token_norm)
        streams = ops.split(ops.norm(x, self._state_norm), *self._mixer.widths)
        if self._token_part:
            token = ops.linear(token, self._token_part)
            streams = [ops.add(ops.linear(own, self._join), token) for own in streams]
        else:
            streams = [ops.linear(ops.concatenate(token, own), self._join) for own in streams]
        return self._layer.run(None, ops, ops.concatenate(*streams))[0]

    def finish(self, ops: Ops, x: Tensor) -> Tensor:
        return self._mixer.mix(ops, x)[0]


AnyMtp = Mtp[Any]

# A subclass comes before its base.
_FAMILIES: dict[type[Llama], type[AnyMtp]] = {
    Qwen4: Qwen4Mtp,
    Qwen35: QwenMtp,
    DeepseekMoe: DeepseekMtp,
    NemotronH: NemotronMtp,
}


def can_have_mtp(model: Model) -> bool:
    return isinstance(model, tuple(_FAMILIES))


def read_mtp(config: ModelConfig, weights: HeadsReader) -> AnyMtp:
    """The layer takes its settings from the target's config, and none from one of its own."""
    config.ignore("transformer_layer_config")
    for family, network in _FAMILIES.items():
        if isinstance(weights.base, family):
            return network(weights.base, weights)
    raise ModelError(
        f"{weights.name} holds an MTP layer, and this model's architecture has none; those of "
        "Qwen3-Next, Qwen3.5, Qwen4, GLM, DeepSeek and Nemotron do. Use another drafter."
    )
