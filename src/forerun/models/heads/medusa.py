"""Medusa: from the target's state at token t, head i guesses token t + 2 + i."""

import re
from dataclasses import dataclass

from forerun.backends.ops import Linear, Ops, Tensor
from forerun.models.heads.heads_reader import HeadsReader
from forerun.models.heads.network import DraftStage, Heads
from forerun.models.model import ModelConfig


@dataclass(eq=False)
class _MedusaHead(DraftStage):
    """Residual blocks over the target's state, which every head reads unchanged."""

    width: int
    blocks: list[Linear]
    lm_head: Linear

    def finish(self, ops: Ops, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = ops.add(x, ops.activate(ops.linear(x, block), "silu"))
        return x


class Medusa(Heads):
    """Medusa heads, in the original, full-model, TGI or vLLM layout."""

    method = "medusa"

    def __init__(self, config: ModelConfig, weights: HeadsReader) -> None:
        prefix = weights.prefix("medusa_head.", "medusa_heads.")
        start = re.escape(prefix)
        is_vllm = bool(weights.matches(start + r"blocks\..*"))
        if is_vllm:
            block = prefix + "blocks.{}.layers.{}"
            heads = weights.count(start + r"(?:blocks|lm_heads)\.(\d{1,3})\..*")
            layers = weights.count(start + r"blocks\.\d+\.layers\.(\d{1,3})\..*")
            bias = config.flag("medusa_fc_bias", False) or bool(weights.matches(r".*\.bias"))
        else:
            block = prefix + "{}.{}.linear"
            heads = weights.count(start + r"(\d{1,3})\..*")
            layers = weights.count(start + r"\d+\.(\d{1,3})\.linear\..*")
            bias = True
        # Published configs miscount their heads, so only the tensors are believed.
        heads, layers = max(1, heads), max(1, layers)
        hidden = weights.base.hidden_size
        blocks = [
            [weights.linear(block.format(i, j), hidden, hidden, bias) for j in range(layers)]
            for i in range(heads)
        ]

        if not is_vllm:
            has_own = bool(weights.matches(start + r"\d+\.\d+\.weight"))
            names = [f"{prefix}{i}.{layers}" for i in range(heads) if has_own]
            layout = "full model" if prefix else "original" if has_own else "TGI v2"
        elif weights.has(f"{prefix}lm_head.weight"):
            names, layout = [f"{prefix}lm_head"], "vLLM"
        else:
            count = 1 if config.flag("original_lm_head", False) else heads
            names, layout = [f"{prefix}lm_heads.{i}" for i in range(count)], "vLLM"
        self.token_map = weights.token_map() if names else None
        # One for each head, or one for all.
        lm_heads = [weights.projection(name, hidden, self.token_map) for name in names] or [
            weights.borrow_head()
        ]
        self.stages = [
            _MedusaHead(hidden, own, lm_heads[index % len(lm_heads)])
            for index, own in enumerate(blocks)
        ]
        self.depth = heads
        self.description = f"{heads} Medusa head{'s' if heads > 1 else ''} in the {layout} layout"
