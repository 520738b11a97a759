"""Telling scores for classes from what only has their shape: distances, and positions."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from onnxcustom.graph.builder import Node, Value, nodes_of
from onnxcustom.graph.traits import (
    CARRIERS,
    CONVOLUTIONS,
    KEEP_ORDER,
    MATRIX_PRODUCTS,
    NORMS,
    RANKINGS,
    SUMS,
)


def are_distances(scores: Value, outputs: Iterable[Value]) -> bool:
    """Whether the least of the scores is the best: the model picks it, or they are distances."""
    chain = list(_traced_back(scores))
    nodes = nodes_of(outputs)

    def is_picked_by(node: Node) -> bool:
        return not set(chain).isdisjoint(_traced_back(node.input))

    picks = {_picks_least(node) for node in nodes if node.kind in RANKINGS and is_picked_by(node)}
    return picks == {True} if picks else _is_distance(chain[-1])


def _picks_least(node: Node) -> bool:
    return node.kind == "ArgMin" or (node.kind == "TopK" and node["largest"] == 0)


def _is_distance(value: Value) -> bool:
    if value.made_by("com.microsoft.CDist"):
        return True
    if norm := value.made_by(*NORMS):
        return norm.input.made_by("Sub") is not None
    total = value.made_by(*SUMS)
    size = None if total is None else total.input.made_by("Abs", "Pow", "Mul")
    if size is None or (size.kind == "Mul" and size.input is not size.inputs[1]):
        return False
    return size.input.made_by("Sub") is not None


def layer_width(scores: Value) -> int | None:
    """How many numbers the last layer gives at each position, if the scores are just those."""
    *_, last = _traced_back(scores)
    node, shape = last.node, last.type.shape
    if node is None or not shape:
        return None
    if node.kind in CONVOLUTIONS:
        width = shape[1]
    elif node.kind in MATRIX_PRODUCTS and node.inputs[1].const is not None:
        width = shape[-1] if node.inputs[1].rank > 1 else 1
    else:
        return None
    return width if isinstance(width, int) else None


def _traced_back(value: Value) -> Iterator[Value]:
    """Yield a value, and those that it is made from with no change in their order."""
    yield value
    while node := value.made_by(*CARRIERS, *KEEP_ORDER):
        computed = [x for x in node.inputs if x is not None and x.const is None and x.type.is_float]
        if len(computed) != 1:
            return
        yield (value := computed[0])
