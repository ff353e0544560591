"""Gemma 4's assistant: a few narrow Gemma layers that have queries only, and read the target's KV.

A row joins the target's embedding of the newest token with the state before it. All rows of a draft
lie at that token's position, and attend to the tokens before it, not to one another.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.backends.ops import Attention, Linear, Matrix, Ops, Tensor
from forerun.errors import ModelError
from forerun.models.architectures.gemma4 import Gemma4
from forerun.models.heads.heads_reader import HeadsReader
from forerun.models.heads.network import DraftStage, Heads
from forerun.models.model import ModelConfig


class TokenClusters(NamedTuple):
    """Ordered embeddings: only the tokens of a row's best few clusters are scored."""

    centroids: Linear
    tokens: NDArray[np.int64]  # [clusters, tokens in each]
    active: int


class _Decoder(Gemma4):
    """The assistant's layers. Each reads what the target's last layer of its type does."""

    def __init__(self, config: ModelConfig, weights: HeadsReader, target: Gemma4) -> None:
        self._target = target
        config.ignore("num_kv_shared_layers")
        config.allow_only("hidden_size_per_layer_input", 0)
        changes = {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
        super().__init__(config.with_values(**changes), weights)

    def stores_kv(self, layer: int) -> bool:
        return False

    def attention_of(self, layer: int) -> Attention:
        kind, target = self.kinds[layer], self._target
        alike = [at for at, own in enumerate(target.kinds) if own == kind]
        theirs = target.attention_of(alike[-1]) if alike else None
        if not theirs or theirs.heads != self.heads_of(layer):
            heads, size = self.heads_of(layer)
            found = "{} of size {}".format(*theirs.heads) if theirs and theirs.heads else "none"
            raise ModelError(
                f"{self.config.name} reads {heads} KV heads of size {size} for {kind}, and this "
                f"model has {found}; use the assistant that was made for it."
            )
        if not theirs.window:
            return theirs
        # A window counts the row's own token, which has no KV yet.
        window = min(theirs.window, self.config.size("sliding_window"))
        return replace(theirs, window=max(1, window - 1))


class Assistant(Heads, DraftStage):
    """The network of `gemma4_assistant`. Its own embedding serves only as its LM head."""

    method = "assistant"
    description = "a Gemma 4 assistant"
    embedding: Matrix

    def __init__(self, config: ModelConfig, weights: HeadsReader) -> None:
        base = weights.base
        if not isinstance(base, Gemma4):
            raise ModelError(
                f"{config.name} is an assistant for Gemma 4, whose KV it reads, and this model is "
                "of another kind; use a drafter that was made for it."
            )
        text = config.section("text_config")
        sizes = config.size("backbone_hidden_size", 1536), text.size("vocab_size", 262144)
        if sizes != (base.hidden_size, base.vocab_size):
            raise ModelError(
                f"{config.name} is for a model of hidden size {sizes[0]} with {sizes[1]} tokens, "
                f"and this one has {base.hidden_size} and {base.vocab_size}; use the assistant "
                "that was made for it."
            )
        tied = config.flag("tie_word_embeddings", True)
        self._decoder = decoder = _Decoder(
            text.with_values(tie_word_embeddings=tied), weights, base
        )
        if decoder.embedding is not decoder.head.matrix:
            weights.matrices.remove(decoder.embedding)
        self.stages, self.width = [self], base.hidden_size
        self.embedding, self.lm_head = weights.borrow(base.embedding), decoder.head
        self._narrow = weights.linear("pre_projection", decoder.hidden_size, 2 * self.width)
        self._widen = weights.linear("post_projection", self.width, decoder.hidden_size)
        config.ignore("num_centroids", "centroid_intermediate_top_k")
        is_ordered = config.flag("use_ordered_embeddings", False)
        self.clusters = _read_clusters(config, weights, decoder) if is_ordered else None

    def advance(self, ops: Ops, embedded: Tensor, x: Tensor) -> list[Tensor]:
        """From rows of the target's embedding and the states before them, to the states for deeper
        drafts and what the LM head reads."""
        x = ops.linear(ops.concatenate(ops.scale(embedded, self.width**0.5), x), self._narrow)
        for layer in self._decoder.layers:
            x = layer(ops, x)
        x = self._decoder.finish(ops, x)
        return [ops.linear(x, self._widen), x]


def _read_clusters(config: ModelConfig, weights: HeadsReader, decoder: Gemma4) -> TokenClusters:
    count, tokens = config.size("num_centroids", 2048), decoder.vocab_size
    centroids = Linear(weights.table("masked_embedding.centroids", count, decoder.hidden_size))
    types = "int64", "int32", "float32"
    order = np.array(weights.tensor("masked_embedding.token_ordering", tokens, types=types).read())
    if tokens % count or not np.array_equal(np.sort(order), np.arange(tokens)):
        raise ModelError(
            f"The token_ordering of {config.name} does not put each of its {tokens} tokens into "
            f"one of {count} equal clusters; download it again."
        )
    active = config.size("centroid_intermediate_top_k", 32, high=count)
    return TokenClusters(centroids, order.astype(np.int64).reshape(count, -1), active)
