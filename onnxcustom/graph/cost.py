"""A rough estimate of a graph's run time, which decides threads and chunk sizes.

It is computed, not measured, so that the same settings always give the same computation.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from onnxcustom.graph.builder import Node, Value, nodes_of
from onnxcustom.graph.types import Dim, product

PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose")
# operator: the position of its second factor
_QUANTIZED_PRODUCTS = {
    **dict.fromkeys(("ConvInteger", "MatMulBnb4", "MatMulInteger", "MatMulNBits"), 1),
    **dict.fromkeys(("QGemm", "QLinearConv", "QLinearMatMul"), 3),
}
_PER_NODE, _PER_ELEMENT, _PER_MULTIPLY = 1e-6, 3e-10, 4e-11
_UNKNOWN_SIZE = 64


def seconds(outputs: Iterable[Value], sizes: Mapping[str, int]) -> float:
    """About how long one core takes, with these numbers for the symbols."""
    return sum(_seconds(node, sizes) for node in nodes_of(outputs))


def is_product(node: Node) -> bool:
    """Whether it is a product of matrices or a convolution, quantized or not."""
    return node.op_type in PRODUCTS or node.op_type in _QUANTIZED_PRODUCTS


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
        return once * (1 if node.op_type == "If" else _UNKNOWN_SIZE)
    written = elements(node.output, sizes)
    if node.op_type in ("Identity", "Reshape", "Shape", "Size", "Squeeze", "Unsqueeze"):
        return _PER_NODE
    if not is_product(node) or any(v.type.shape is None for v in node.inputs):
        return _PER_NODE + _PER_ELEMENT * written
    a, b = node.input, node.inputs[_QUANTIZED_PRODUCTS.get(node.op_type, 1)]
    depth = a.shape[0 if node["transA"] else -1]
    if "Conv" in node.op_type:
        depth = product(b.shape[1:])
    return _PER_NODE + written * (_PER_ELEMENT + _PER_MULTIPLY * _number(depth, sizes))
