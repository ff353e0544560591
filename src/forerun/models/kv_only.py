"""Cuts a forward pass down to what it takes to fill its KV."""

from dataclasses import replace

from forerun.backends.graph import Graph, Step, Value
from forerun.backends.ops import Attention


def kv_only(graph: Graph) -> Graph:
    """A graph that stores the same keys and values, and whose outputs mean nothing.

    Of a network with one layer that leaves little: no queries, no attention and no MLP.
    """
    kept: list[Step] = []
    needed: set[Value] = set()
    outputs: list[Value] = []
    for step in reversed(graph.steps):
        if needed.isdisjoint(step.results):
            steps = _stores_of(step)
            outputs += step.results if steps else ()
        elif step.operation == "linears":
            x, *layers = step.arguments
            pairs = [pair for pair in zip(layers, step.results, strict=True) if pair[1] in needed]
            layers_kept, results = zip(*pairs, strict=True)
            steps = [Step("linears", (x, *layers_kept), results)]
        else:
            steps = [step]
        needed.update(a for own in steps for a in own.arguments if type(a) is Value)
        kept += steps
    return Graph(kept[::-1], outputs)


def _stores_of(step: Step) -> list[Step]:
    """Steps that store what this one does. Each row attends only to itself, which costs nothing."""

    def store(keys: Value, values: Value | None, attention: Attention) -> Step:
        alone = replace(attention, window=1, sinks=None)
        return Step("attend", (keys, keys, values, alone), step.results)

    if step.operation == "attend" and step.arguments[1] is not None:
        return [store(*step.arguments[1:])]
    if step.operation == "attend_sparsely":
        _, keys, values, _, index_keys, attention, indexer = step.arguments
        index = replace(attention, layer=indexer.layer, heads=(1, indexer.head_dim))
        return [store(keys, values, attention), store(index_keys, None, index)]
    return []
