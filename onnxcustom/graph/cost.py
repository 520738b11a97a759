"""A rough estimate of a graph's run time, which decides threads and chunk sizes.

It is computed, not measured, so that the same settings always give the same computation.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from onnxcustom.graph.builder import Node, Value, nodes_of
from onnxcustom.graph.traits import PRODUCTS, RESHAPES, SHAPE_READERS, STATIC_PRODUCTS
from onnxcustom.graph.types import Dim, product

_PER_NODE, _PER_ELEMENT, _PER_MULTIPLY = 1e-6, 3e-10, 4e-11
_UNKNOWN_SIZE = 64
_FREE = SHAPE_READERS | RESHAPES - {"Flatten"}


def seconds(outputs: Iterable[Value], sizes: Mapping[str, int]) -> float:
    """About how long one core takes, with these numbers for the symbols."""
    return sum(_seconds(node, sizes) for node in nodes_of(outputs))


def elements(value: Value, sizes: Mapping[str, int]) -> int:
    shape = value.type.shape
    return _UNKNOWN_SIZE**3 if shape is None else _number(product(shape), sizes)


def _number(dim: Dim, sizes: Mapping[str, int]) -> int:
    if isinstance(dim, int):
        return dim
    count = dim.coefficient
    for factor in dim.factors:
        count *= sizes.get(factor, _UNKNOWN_SIZE)
    return count


def _seconds(node: Node, sizes: Mapping[str, int]) -> float:
    if node.bodies:
        once = sum(_seconds(inner, sizes) for body in node.bodies for inner in body.nodes)
        return once * (1 if node.kind == "If" else _UNKNOWN_SIZE)
    written = elements(node.output, sizes)
    if node.kind in _FREE:
        return _PER_NODE
    if node.kind not in PRODUCTS or any(v.type.shape is None for v in node.inputs):
        return _PER_NODE + _PER_ELEMENT * written
    a, b = node.input, node.inputs[3 if node.kind in STATIC_PRODUCTS else 1]
    depth = a.shape[0 if node["transA"] else -1]
    if "Conv" in node.op_type:
        depth = product(b.shape[1:])
    return _PER_NODE + written * (_PER_ELEMENT + _PER_MULTIPLY * _number(depth, sizes))
