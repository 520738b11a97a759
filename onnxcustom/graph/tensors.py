"""Small numpy-like helpers over the operators, which work with symbolic sizes too."""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import Any

import numpy as np

from onnxcustom.graph import op
from onnxcustom.graph.builder import Value, apply, constant
from onnxcustom.graph.schemas import earliest
from onnxcustom.graph.types import Shape, Type, onnx_dtype, widened

Size = int | Value
"""A size in a formula: a number, or an int64 tensor of one element that holds it at run time."""


def size(x: Value, axis: int) -> Size:
    """The size of an axis."""
    if x.type.shape is not None and isinstance(known := x.shape[axis], int):
        return known
    return op.Shape(x, start=axis, end=axis + 1 or None)


def sizes(x: Value) -> list[Size]:
    """The sizes of all axes."""
    return [size(x, axis) for axis in range(x.rank)]


def vector(*items: Size) -> Value:
    """An int64 vector of numbers and of other such vectors."""
    parts = [item if isinstance(item, Value) else constant([item], np.int64) for item in items]
    if len(parts) < 2:
        return parts[0] if parts else constant([], np.int64)
    return op.Concat(*parts, axis=0)


def divided(whole: Size, parts: int) -> Size:
    """Divide a size, rounding down."""
    return whole // parts if isinstance(whole, int) else whole / parts


def arange(length: Size) -> Value:
    """The int64 numbers from 0 up to, but without, `length`."""
    return op.Range(0, reshape(vector(length)), 1)


def reshape(x: Value, *shape: Size) -> Value:
    """`x` in another shape, where one size may be -1."""
    result = op.Reshape(x, vector(*shape))
    return x if x.type.shape is not None and result.type.shape == x.shape else result


def reshape_like(x: Value, like: Value) -> Value:
    """`x` in the shape of `like`, which has as many elements."""
    shape = like.type.shape
    if shape is not None and x.type.shape == shape:
        return x
    if shape is None or 0 in shape or sum(not isinstance(d, int) for d in shape) > 1:
        return assume(op.Reshape(x, op.Shape(like), allowzero=1), shape)
    return assume(op.Reshape(x, [d if isinstance(d, int) else -1 for d in shape]), shape)


def expand_like(x: Value, like: Value) -> Value:
    """`x` broadcast to the shape of `like`."""
    if like.type.shape is not None and x.type.shape == like.shape:
        return x
    return assume(op.Expand(x, op.Shape(like)), like.type.shape)


def assume(x: Value, shape: Shape | None) -> Value:
    """`x`, with a shape that is certain though inference cannot tell. Free at run time."""
    if shape is None or x.type.shape == shape:
        return x
    return apply(earliest("Identity"), [x], outputs=[Type(x.type.dtype, shape)])[0]


def ranked(x: Value, rank: int) -> Value:
    """Give `x` the rank that its operator demands, where none is known."""
    return x if x.type.shape is not None else assume(x, x.type.with_shape([None] * rank).shape)


def unwrapped(x: Value, stop: Container[Value] = ()) -> Value:
    """`x` without the Identity nodes round it, as from `assume`. It ends at any of `stop`."""
    while x not in stop and (node := x.made_by("Identity")):
        x = node.input
    return x


def cast(x: Value, dtype: Any) -> Value:
    return x if x.type.dtype == np.dtype(dtype) else op.Cast(x, to=onnx_dtype(dtype))


def wide(x: Value) -> Value:
    """Cast half floats to float32, in which squares and sums do not overflow."""
    return cast(x, widened(x.dtype))


def mask(condition: Value, like: Value) -> Value:
    """A condition as ones and zeros. Multiplying by it is eight times cheaper than ``Where``."""
    return cast(condition, like.dtype)


def full_like(x: Value, fill: float) -> Value:
    filled = op.ConstantOfShape(op.Shape(x), value=np.full(1, fill, x.dtype))
    return assume(filled, x.type.shape)


def zeros_like(x: Value) -> Value:
    return full_like(x, 0)


def total(x: Value, axes: Iterable[int] | None = None, *, keepdims: bool = False) -> Value:
    """The sum over some axes; by default over all."""
    axes = None if axes is None else list(axes)
    return x if axes == [] else op.ReduceSum(x, axes, keepdims=int(keepdims))


def mean(x: Value, axes: Iterable[int] | None = None, *, keepdims: bool = False) -> Value:
    """The mean over some axes; by default over all."""
    axes = None if axes is None else list(axes)
    return x if axes == [] else op.ReduceMean(x, axes, keepdims=int(keepdims))


def transpose(x: Value, perm: Iterable[int]) -> Value:
    perm = list(perm)
    return x if perm == sorted(perm) else op.Transpose(x, perm=perm)


def swap_axes(x: Value, a: int = -2, b: int = -1) -> Value:
    perm = list(range(x.rank))
    perm[a], perm[b] = perm[b], perm[a]
    return transpose(x, perm)


def inverse_root(x: Value) -> Value:
    return op.Reciprocal(op.Sqrt(x))


def softplus(x: Value) -> Value:
    """``log(1 + exp(x))`` without overflow, in float64 too, where the runtime has no Softplus."""
    # With this form of abs, the slope at 0 comes out as the true 1/2.
    positive = op.Relu(x)
    return positive + op.Log(op.Exp(-positive) + op.Exp(x - positive))
