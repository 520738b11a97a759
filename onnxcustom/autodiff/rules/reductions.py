"""Reductions, whole and cumulative. The axes may be known only at run time."""

from __future__ import annotations

from onnxcustom.autodiff.registry import rule
from onnxcustom.autodiff.rules.arithmetic import nonzero
from onnxcustom.graph import Node, Value, op
from onnxcustom.graph.tensors import cast, expand_like, mask
from onnxcustom.graph.types import product, quotient


def _kept(node: Node, y: Value) -> Value:
    """A result of the node, or its gradient, with the reduced axes back in as ones."""
    axes = node.optional(1)
    if node["keepdims"] or axes is None or axes.type.shape == (0,):
        return y
    return op.Unsqueeze(y, axes)


def _alike(node: Node, reduction: str, x: Value) -> Value:
    """Another reduction over the node's axes."""
    skip = node["noop_with_empty_axes"]
    return getattr(op, reduction)(x, node.optional(1), keepdims=1, noop_with_empty_axes=skip)


def _count(node: Node) -> Value | int:
    """How many elements go into each result."""
    x, y = node.input, node.output
    if x.type.shape is not None and y.type.shape is not None:
        count = quotient(product(x.shape), product(y.shape))
        if isinstance(count, int):
            return count
    return cast(op.Size(x), x.dtype) / cast(op.Size(y), x.dtype)


@rule("ReduceSum")
def reduce_sum(node: Node, g: Value) -> Value:
    return expand_like(_kept(node, g), node.input)


@rule("ReduceMean")
def reduce_mean(node: Node, g: Value) -> Value:
    return reduce_sum(node, g / _count(node))


@rule("ReduceMax", "ReduceMin")
def reduce_extremum(node: Node, g: Value) -> Value:
    winners = mask(op.Equal(node.input, _kept(node, node.output)), g)
    return winners * (_kept(node, g) / _alike(node, "ReduceSum", winners))


@rule("ReduceProd")
def reduce_prod(node: Node, g: Value) -> Value:
    # The product of the other elements, which is not ``y / x`` where there are zeros.
    x = node.input
    is_zero = mask(op.Equal(x, 0), g)
    other_zeros = _alike(node, "ReduceSum", is_zero) - is_zero
    others = _alike(node, "ReduceProd", x + is_zero) / (x + is_zero)
    return _kept(node, g) * others * mask(op.Equal(other_zeros, 0), g)


@rule("ReduceSumSquare")
def reduce_sum_square(node: Node, g: Value) -> Value:
    return _kept(node, 2 * g) * node.input


@rule("ReduceL1")
def reduce_l1(node: Node, g: Value) -> Value:
    return _kept(node, g) * op.Sign(node.input)


@rule("ReduceL2")
def reduce_l2(node: Node, g: Value) -> Value:
    return _kept(node, g / nonzero(node.output)) * node.input


@rule("ReduceLogSum")
def reduce_log_sum(node: Node, g: Value) -> Value:
    return reduce_sum(node, g * op.Exp(-node.output))


@rule("ReduceLogSumExp")
def reduce_log_sum_exp(node: Node, g: Value) -> Value:
    return _kept(node, g) * op.Exp(node.input - _kept(node, node.output))


@rule("CumSum")
def cumulative_sum(node: Node, g: Value) -> Value:
    return op.CumSum(g, node.inputs[1], exclusive=node["exclusive"], reverse=1 - node["reverse"])


@rule("CumProd")
def cumulative_product(node: Node, g: Value) -> Value:
    # A product varies with a factor only if none of its other factors is 0.
    x, axis = node.inputs
    is_zero = mask(op.Equal(x, 0), g)
    zeros = op.CumSum(is_zero, axis, **node.attributes)
    terms = g * op.CumProd(x + is_zero, axis, **node.attributes)
    clear, lone = (cumulative_sum(node, terms * mask(op.Equal(zeros, n), g)) for n in (0, 1))
    return clear / (x + is_zero) + lone * is_zero
