"""The runtime's quickest CPU kernels, in place of nodes that say the same more plainly."""

from __future__ import annotations

import numpy as np

from onnxcustom.graph import op
from onnxcustom.graph.builder import Node, Value, apply
from onnxcustom.graph.cost import elements
from onnxcustom.graph.rewriting import node_pass
from onnxcustom.graph.tensors import reshape, reshape_like, size, vector
from onnxcustom.graph.traits import BINARY_ARITHMETIC, EXTREMA
from onnxcustom.graph.types import product

_LARGE, _MANY = 1 << 20, 1 << 10


@node_pass(copy=True)
def with_quick_kernels(node: Node) -> Value | None:
    """Choose a quicker kernel, which changes nothing but the rounding."""
    quicker = _QUICKER.get(node.kind)
    return quicker(node) if quicker and node.output.type.dtype == np.float32 else None


def _relu_mask(node: Node) -> Value | None:
    """One pass for two. Any normal positive number times the largest float is clipped to 1."""
    comparison = node.input.made_by("Greater")
    if comparison is None or comparison.input.type.dtype != np.float32:
        return None
    y, bound = comparison.inputs
    if not y.made_by("Relu") or bound.type.shape != () or bound.const != 0:
        return None
    return op.HardSigmoid(y, alpha=float(np.finfo(np.float32).max), beta=0.0)


def _column_sums(node: Node) -> Value | None:
    """A bias's gradient as a product with ones, which takes a quarter to a half of the time."""
    x, axes = node.input, node.optional(1)
    if len(x.type.shape or ()) != 2 or axes is None or axes.type.content != (0,):
        return None
    shape = vector(*[1] * node["keepdims"], size(x, 0))
    return op.Expand(np.ones((), x.dtype), shape) @ x


def _late_zeros(node: Node) -> Value | None:
    """The zeros under an embedding's gradient, made when needed. A constant would be kept."""
    base, indices, updates = node.inputs
    filled = base.made_by("ConstantOfShape")
    if filled is None or np.any(filled["value"]) or base.type.shape is None:
        return None
    if elements(base, {}) < _LARGE:
        return None
    nothing = [0] * base.rank
    zeros = op.Pad(op.Slice(updates, nothing, nothing), vector(*nothing, filled.input))
    return apply(node.operator, [zeros, indices, updates], node.attributes, [base.type])[0]


def _long_runs(node: Node) -> Value | None:
    """A scalar in its partner's rank. Else 1 x 1 filters would be taken one element at a time."""
    shape = node.output.type.shape
    if not shape or shape[-1] != 1 or all(x.type.shape != () for x in node.inputs):
        return None
    if elements(node.output, {}) < _MANY:
        return None
    ones, types = [1] * len(shape), [node.output.type]
    return node.with_operands(lambda x: reshape(x, *ones) if x.type.shape == () else x, types)[0]


def _as_a_matrix(node: Node) -> Value | None:
    """Two pairs of axes exchanged, which the runtime would do by its slowest, general way."""
    shape = node.input.type.shape
    if tuple(node["perm"] or ()) != (2, 3, 0, 1) or shape is None:
        return None
    rows, columns = (
        n if isinstance(n, int) and n else -1 for n in map(product, (shape[:2], shape[2:]))
    )
    if rows == columns == -1 or 0 in shape:
        return None
    return reshape_like(op.Transpose(reshape(node.input, rows, columns)), node.output)


_QUICKER = {"Cast": _relu_mask, "ReduceSum": _column_sums, "ScatterElements": _late_zeros}
_QUICKER |= dict.fromkeys(BINARY_ARITHMETIC | EXTREMA, _long_runs)
_QUICKER["Transpose"] = _as_a_matrix
