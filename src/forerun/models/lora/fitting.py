"""Turns a PEFT adapter into updates of a model's matrices, or refuses it by a tensor's name."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.backends.adapter import Adapter, LowRank
from forerun.backends.ops import Matrix
from forerun.checkpoints.peft_adapter import PeftAdapter, StoredFactors
from forerun.checkpoints.stored import StoredTensor
from forerun.errors import ModelError
from forerun.models.lora.targets import Target, Targets, module_key
from forerun.models.multimodal import TOWERS
from forerun.utils.log import logger

_KV_PROJECTION = re.compile(r"layers\.(\d{1,9})\.self_attn\.[kv]_proj")
_ROWS_COMPARED = 32768
# How far a row of a saved copy may lie from the model's, as a share of its length: the rounding to
# bfloat16, and to codes of a few bits.
_FLOAT_TOLERANCE = 0.01
_CODES_TOLERANCE = 0.4


def fit_adapter(stored: PeftAdapter, targets: Targets, exact: bool) -> Adapter:
    """The factors are held in float32 if the model is `exact`, and otherwise in float16."""
    fitting = _Fitting(stored, targets, np.float32 if exact else np.float16)
    idle = []
    for module, factors in stored.factors.items():
        if _never_runs(module_key(module), targets):
            idle.append(factors.a_name)
        else:
            fitting.add(module, factors)
    for module, (name, tensor) in stored.copies.items():
        fitting.check_copy(module_key(module), name, tensor)
    if not fitting.products and not fitting.embeddings:
        raise ModelError(f"The adapter {stored.name} has no LoRA tensors that bear on text.")
    if idle:
        logger.info(
            "%d modules of the adapter %s, such as that of %s, have no bearing on text.",
            *(len(idle), stored.name, idle[0][:200]),
        )
    return Adapter(stored.digest, fitting.products, fitting.embeddings)


def _never_runs(key: str, targets: Targets) -> bool:
    """Whether it belongs to a model of images or sound, or makes KV that its layer never reads."""
    match = _KV_PROJECTION.fullmatch(key)
    if match and f"layers.{match[1]}.self_attn.q_proj" in targets.linears:
        return int(match[1]) >= targets.layers_with_kv
    return key.partition(".")[0] in TOWERS


class _Fitting:
    """The updates that have been found so far."""

    def __init__(self, stored: PeftAdapter, targets: Targets, float_type: type) -> None:
        self._stored = stored
        self._targets = targets
        self._float_type = float_type
        self.products: dict[Matrix, LowRank] = {}
        self.embeddings: dict[Matrix, LowRank] = {}

    def add(self, module: str, factors: StoredFactors) -> None:
        key, targets = module_key(module), self._targets
        if factors.is_embedding and (table := targets.embeddings.get(key)):
            self._check_shapes(factors, table.inputs, table.outputs)
            scale = self._stored.scale_of(module, len(factors.a), factors.a_name)
            self.embeddings[table] = self._narrowed(factors.a, factors.b, scale)
        elif not factors.is_embedding and (target := targets.linears.get(key)):
            self._check_shapes(factors, *target.shape)
            scale = self._stored.scale_of(module, len(factors.a), factors.a_name)
            self._add_parts(target, factors, scale)
        elif stacks := targets.stacks.get(key.removesuffix(".base_layer")):
            self._add_stack(module, stacks, factors)
        else:
            reason = "the model has no such linear layer or token embedding"
            raise self._stored.misfit(factors.a_name, reason)

    def check_copy(self, key: str, name: str, tensor: StoredTensor) -> None:
        """Admits a whole matrix only if it is the model's own embedding or LM head."""
        targets = self._targets
        table = targets.linears[key].parts[0].matrix if key == "lm_head" else None
        if not (table := table or targets.embeddings.get(key)):
            raise self._stored.misfit(name, "it is no LoRA factor, and whole layers are not loaded")
        if tensor.shape != (table.outputs, table.inputs):
            shapes = f"{list(tensor.shape)}, and the model's is {[table.outputs, table.inputs]}"
            raise self._stored.misfit(name, f"it is {shapes}; added tokens are not supported")
        own = StoredTensor(tensor.shape, table.stored_type, table.read, table.quant_spec)
        tolerance = _CODES_TOLERANCE if table.quant_spec else _FLOAT_TOLERANCE
        floats = None if table.quant_spec else table.read()
        for start in range(0, table.outputs, _ROWS_COMPARED):
            rows = slice(start, start + _ROWS_COMPARED)
            ours = np.asarray(own.rows(rows).read() if floats is None else floats[rows], np.float32)
            errors = np.linalg.norm(tensor.rows(rows).read().astype(np.float32) - ours, axis=1)
            lengths = np.linalg.norm(ours, axis=1)
            if not (errors <= tolerance * (lengths + 0.01 * lengths.mean())).all():
                reason = "it differs from the model's own, and whole layers are not loaded"
                raise self._stored.misfit(name, reason)

    def _add_stack(self, module: str, stacks: dict[str, list[Target]], both: StoredFactors) -> None:
        """A holds one expert's rows after another's, and B's columns take turns among them.

        The names do not say which parameter is meant. The first wraps the experts themselves, and
        so has "base_layer" in its name if the second is there too.
        """
        first, second = stacks
        fitting = [own for own in stacks if stacks[own][0].shape == (len(both.b), both.a.shape[1])]
        is_first = module.endswith(".base_layer") or second not in self._stored.targets
        parameter = fitting[0] if len(fitting) == 1 else first if is_first else second
        members = stacks[parameter]
        self._check_shapes(both, *members[0].shape, len(members))
        rank = len(both.a) // len(members)
        name = f"{module.removesuffix('.base_layer')}.{parameter}"
        scale = self._stored.scale_of(name, rank, both.a_name)
        for index, target in enumerate(members):
            a, b = both.a[index * rank : (index + 1) * rank], both.b[:, index :: len(members)]
            self._add_parts(target, both._replace(a=a, b=b), scale)

    def _check_shapes(self, own: StoredFactors, outputs: int, inputs: int, count: int = 1) -> None:
        rank = max(1, len(own.a) // count) * count
        checks = (
            (own.a_name, own.a.shape, (rank, inputs)),
            (own.b_name, own.b.shape, (outputs, rank)),
        )
        for name, shape, needed in checks:
            if shape != needed:
                reason = f"it is {list(shape)}, and the model needs {list(needed)}"
                raise self._stored.misfit(name, f"{reason}; use the model that it was trained on")

    def _add_parts(self, target: Target, factors: StoredFactors, scale: float) -> None:
        whole = self._narrowed(factors.a, factors.b, scale)
        for matrix, rows, columns, is_transposed in target.parts:
            if matrix in self.products:
                raise self._stored.misfit(factors.a_name, "another tensor changes that layer too")
            a, b = whole.a[:, columns], whole.b[rows]
            self.products[matrix] = LowRank(*((b.T, a.T) if is_transposed else (a, b)), whole.scale)

    def _narrowed(self, a: NDArray[Any], b: NDArray[Any], scale: float) -> LowRank:
        """Each factor's size moves into the scale, as a power of two, so that float16 holds it."""
        a_power, b_power = (int(np.frexp(np.abs(factor).max())[1]) for factor in (a, b))
        a, b = np.ldexp(a, -a_power), np.ldexp(b, -b_power)
        kind = self._float_type
        return LowRank(a.astype(kind), b.astype(kind), scale * 2.0 ** (a_power + b_power))
