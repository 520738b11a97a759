"""Elementwise arithmetic. Broadcasting is undone by the sweep, not here."""

from __future__ import annotations

import math
from functools import reduce

import numpy as np

from onnxcustom.autodiff.registry import Gradients, flat, rule
from onnxcustom.graph import Node, Value, op
from onnxcustom.graph.tensors import cast, mask

flat("Sign", "Floor", "Ceil", "Round", "Hardmax", "EyeLike")
flat("MelWeightMatrix", "RandomNormalLike", "RandomUniformLike", "Bernoulli")


def nonzero(x: Value, beside: Value | None = None) -> Value:
    """`x` with 1 in place of 0, to divide by; or only where `beside` is 0 too."""
    is_zero = op.Equal(x, 0) if beside is None else op.Equal(x, 0) & op.Equal(beside, 0)
    return x + mask(is_zero, x)


def _limits(x: Value) -> np.finfo[np.floating]:
    return np.finfo(x.dtype if x.dtype.kind == "f" else np.float32)


def over_root(g: Value, root: Value) -> Value:
    """`g` divided by a square root, where a root of 0 counts as the least one above it.

    The slope there is then huge but finite, so that the 0 of a Relu, a Clip or a square before
    it gives 0, as in PyTorch, and not NaN.
    """
    return g / op.Max(root, math.sqrt(_limits(root).smallest_subnormal))


@rule("Identity", "Cast", "CastLike", "Expand")
def identity(node: Node, g: Value) -> Value:
    return g


@rule("Add", "Sum")
def add(node: Node, g: Value) -> Gradients:
    return [g for _ in node.inputs]


@rule("Sub")
def sub(node: Node, g: Value) -> Gradients:
    return g, -g


@rule("Mul")
def mul(node: Node, g: Value) -> Gradients:
    a, b = node.inputs
    return 2 * g * a if a is b else (g * b, g * a)


@rule("Div")
def div(node: Node, g: Value) -> Gradients:
    share = g / node.inputs[1]
    return share, -share * node.output


@rule("Mean")
def mean(node: Node, g: Value) -> Gradients:
    return [g / len(node.inputs)] * len(node.inputs)


@rule("Neg")
def neg(node: Node, g: Value) -> Value:
    return -g


@rule("Abs")
def absolute(node: Node, g: Value) -> Value:
    return g * op.Sign(node.input)


@rule("Reciprocal")
def reciprocal(node: Node, g: Value) -> Value:
    return -g * node.output * node.output


@rule("Exp")
def exp(node: Node, g: Value) -> Value:
    return g * node.output


@rule("Log")
def log(node: Node, g: Value) -> Value:
    # Where no gradient arrives, as in a branch that Where discards, 0/0 must be 0.
    return g / nonzero(node.input, beside=g)


@rule("Sqrt")
def sqrt(node: Node, g: Value) -> Value:
    return over_root(0.5 * g, node.output)


@rule("Pow")
def power(node: Node, g: Value) -> Gradients:
    x, y = node.input, node.output
    n = cast(node.inputs[1], x.dtype)
    by_exponent = g * y * op.Log(nonzero(x))
    known = node.inputs[1].const
    if known is not None and known.size == 1 and known.item() in (2, 3):  # Pow is a slow kernel
        return g * (n * x if known.item() == 2 else n * x * x), by_exponent
    # As in `over_root`, an infinite slope at 0 becomes a huge one.
    base = x + mask(op.Equal(x, 0) & (n < 1), x) * float(_limits(x).tiny)
    return g * (n * base ** (n - 1)), by_exponent


@rule("Mod")
def mod(node: Node, g: Value) -> Gradients:
    a, b = node.inputs
    return g, -g * op.Round((a - node.output) / b)


@rule("Max", "Min")
def extremum(node: Node, g: Value) -> Gradients:
    winners = [mask(op.Equal(x, node.output), g) for x in node.inputs]
    share = g / reduce(Value.__add__, winners)
    return [share * won for won in winners]


@rule("Clip")
def clip(node: Node, g: Value) -> Gradients:
    x, low, high = node.input, node.optional(1), node.optional(2)
    y = node.output
    if not x.type.is_float:  # quantized codes, which older runtimes cannot compare
        x, y, high = (
            cast(x, "int32"),
            cast(y, "int32"),
            high if high is None else cast(high, "int32"),
        )
    passed = op.Equal(y, x)
    # The upper bound wins when the two cross.
    at_high = ~passed if high is None else ~passed & op.Equal(y, high)
    at_low = ~passed if high is None else ~passed & ~at_high
    return g * mask(passed, g), None if low is None else g * mask(at_low, g), g * mask(at_high, g)


@rule("Where")
def where(node: Node, g: Value) -> Gradients:
    # Not a product with a mask: the gradient may be infinite where it is discarded.
    condition = node.input
    return None, op.Where(condition, g, 0), op.Where(condition, 0, g)


@rule("Erf")
def erf(node: Node, g: Value) -> Value:
    x = node.input
    return g * (2 / math.sqrt(math.pi)) * op.Exp(-x * x)
