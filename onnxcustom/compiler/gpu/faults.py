"""Ways round the kernels that WebGPU has, but gets wrong or fails in."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

from onnxcustom.compiler.gpu.operators import with_formulas
from onnxcustom.graph import Node, Value, op
from onnxcustom.graph.tensors import Size, size, total, vector

_BUFFERS = 8
"""The tensors that one shader may read and write, on every adapter."""


def without_faulty_kernels(outputs: Iterable[Value]) -> list[Value]:
    def formula(node: Node) -> Value | Sequence[Value] | None:
        way = _WAYS_ROUND.get(node.op_type)
        return way(node) if way and node.input.type.shape is not None else None

    return with_formulas(outputs, formula)


def _split(node: Node) -> Sequence[Value] | None:
    """The kernel writes all parts in one shader, and fails if they are too many."""
    x, axis, count = node.input, node["axis"], len(node.outputs)
    if count < _BUFFERS:
        return None
    if (given := node.optional(1)) is None:
        lengths: list[Size] = [(vector(size(x, axis)) + (count - 1)) / count] * count
    elif given.const is not None:
        lengths = given.const.tolist()
    else:
        lengths = [op.Gather(given, [i]) for i in range(count)]
    edges = [vector(edge) for edge in accumulate(lengths, initial=0)]
    return [op.Slice(x, start, end, [axis]) for start, end in pairwise(edges)]


def _where(node: Node) -> Value | None:
    """The kernel fails to broadcast a choice between truths."""
    condition, a, b = node.inputs
    return (condition & a) | (~condition & b) if a.type.dtype == bool else None


def _empty_product(node: Node) -> Value | None:
    """The kernel crashes on a sum of no terms."""
    a, b = node.inputs
    if a.shape[-1] != 0 or a.rank < 2 or len(b.type.shape or ()) < 2:
        return None
    return total(a, [-1], keepdims=True) * total(b, [-2], keepdims=True)


_WAYS_ROUND = {"MatMul": _empty_product, "Split": _split, "Where": _where}
