"""What a model keeps between passes, as its layers declare it in their calls of `Ops`."""

from dataclasses import replace

from forerun.backends.cache_spec import CacheSpec, ConvState, KvShape, PagedKv, RecurrentState
from forerun.backends.graph import Step, trace
from forerun.backends.ops import Experts, Ops, Tensor
from forerun.models.model import Model


def cache_spec_of(model: Model, max_length: int | None = None) -> CacheSpec:
    """Traces a model to find the KV and the states that it keeps."""
    return cache_spec_of_steps(_steps_of(model), model.kv_shape, max_length or model.max_length)


def cache_spec_of_steps(steps: list[Step], usual: KvShape, longest: int) -> CacheSpec:
    """What these steps keep, for sequences of up to `longest` tokens.

    Only a layer that stores KV gets pages, and keeps them for the longest window among those that
    read it. A window as long as the context frees nothing, so it counts as none.
    """
    stored: dict[int, PagedKv] = {}  # by `Attention.layer`
    reach: dict[int, int] = {}  # likewise: the most positions that are read
    states: list[ConvState | RecurrentState] = []
    for operation, arguments, _ in steps:
        if operation == "attend_sparsely":
            *inputs, _, _, attention, indexer = arguments
            stored[indexer.layer] = PagedKv(indexer.layer, 1, indexer.head_dim, has_values=False)
            reach[indexer.layer] = longest
            operation, arguments = "attend", (*inputs, attention)
        if operation == "attend":
            _, keys, values, attention = arguments
            layer = attention.layer
            reach[layer] = max(attention.window or longest, reach.get(layer, 0))
            if keys is not None:
                heads, size = attention.heads or (usual.heads, usual.head_dim)
                stored[layer] = PagedKv(layer, heads, size, has_values=values is not None)
        elif operation in ("convolve", "recur", "embed_ngrams"):
            states.append(arguments[-1].state)
    kv = (replace(stored[at], window=reach[at] if reach[at] < longest else 0) for at in stored)
    return CacheSpec(tuple(kv), tuple(states))


def shared_kv_layers(model: Model) -> set[int]:
    """The layers whose KV later layers read."""
    attends = (step.arguments for step in _steps_of(model) if step.operation == "attend")
    return {attention.layer for _, keys, _, attention in attends if keys is None}


def mixtures_of(model: Model) -> list[Experts]:
    return [step.arguments[2] for step in _steps_of(model) if step.operation == "experts"]


def _steps_of(model: Model) -> list[Step]:
    def body(ops: Ops) -> list[Tensor]:
        x = model.embed(ops)
        for layer in model.layers:
            x = layer(ops, x)
        return [x]

    return trace(body, 0).steps
