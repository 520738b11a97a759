"""Undoing broadcasting: the one place where a gradient gets the shape of its value."""

from __future__ import annotations

import numpy as np

from onnxcustom.graph import Value, op
from onnxcustom.graph.tensors import assume, reshape_like, total


def unbroadcast(g: Value, x: Value) -> Value:
    """Sum `g` over the axes along which `x` was broadcast to it."""
    if x.type.shape is None or g.type.shape is None:
        return _at_run_time(g, x)
    extra = g.rank - x.rank
    if extra < 0:
        raise TypeError(f"a gradient of shape {g.shape} does not fit a value of shape {x.shape}")
    pairs = list(enumerate(zip(x.shape, g.shape[extra:]), extra))
    stretched = [axis for axis, (own, full) in pairs if own == 1 and full != 1]
    doubtful = [axis for axis, (own, full) in pairs if own != full and not isinstance(own, int)]
    if doubtful:  # a symbolic size may turn out to be 1
        is_one = op.Equal(op.Gather(op.Shape(x), [axis - extra for axis in doubtful]), 1)
        axes = op.Compress(np.array(doubtful), is_one, axis=0)
        summed = op.ReduceSum(g, axes, keepdims=1, noop_with_empty_axes=1)
        g = assume(summed, g.type.with_shape([*g.shape[:extra], *[None] * x.rank]).shape)
    if not stretched:
        return assume(total(g, range(extra)), x.shape)
    summed = total(g, [*range(extra), *stretched], keepdims=True)
    return reshape_like(summed, x) if extra else assume(summed, x.shape)


def _at_run_time(g: Value, x: Value) -> Value:
    own, full = op.Shape(x), op.Shape(g)
    ones = op.ConstantOfShape(op.Shape(full) - op.Shape(own), value=np.ones(1, np.int64))
    axes = op.Reshape(op.NonZero(op.Equal(op.Concat(ones, own, axis=0), 1)), [-1])
    return reshape_like(op.ReduceSum(g, axes, keepdims=1, noop_with_empty_axes=1), x)
