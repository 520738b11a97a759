"""Resampling pictures as Pillow does, by a matrix product for each axis.

Resize only smooths what it shrinks from opset 18 on, and it cannot take another window of each
picture. The operators here are alike in every opset from 9.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from onnxcustom.graph import op
from onnxcustom.graph.builder import Value, constant
from onnxcustom.graph.tensors import Size, cast, swap_axes, vector

_GRAIN = 2**15
"""With weights in such parts, float32 adds pixels up exactly, so every runtime rounds alike."""


def _triangle(distance: Value) -> Value:
    return op.Relu(1 - distance)


def _cubic(distance: Value) -> Value:
    """Keys' kernel, with a = -1/2."""
    near = (1.5 * distance - 2.5) * distance * distance + 1
    rest = op.Relu(2 - distance)
    return op.Where(distance < 1, near, 0.5 * (1 - distance) * rest * rest)


FILTERS: dict[str, Callable[[Value], Value]] = {"bilinear": _triangle, "bicubic": _cubic}
"""The weight of a pixel by its distance."""


def resampled(
    x: Value, axis: int, count: int, start: Value, step: Value, kind: str = "bilinear"
) -> Value:
    """`count` pixels along axis -1 or -2 of float32 pictures, rounded to levels from 0 to 255.

    The first new pixel begins at `start`, and each is `step` old ones long; a negative step goes
    backwards. Both broadcast against ``[..., 1, 1]``.
    """
    known = x.shape[axis]
    length: Size = known if isinstance(known, int) else op.Gather(op.Shape(x), [x.rank + axis])
    ones = op.ConstantOfShape(vector(length), value=np.ones(1, np.float32))
    old = cast(op.NonZero(ones), np.float32) + 0.5  # Range came with opset 11
    new = start + step * constant(np.arange(count)[:, None] + 0.5, np.float32)
    weights = FILTERS[kind](abs(old - new) / op.Max(abs(step), 1))
    weights = weights / (weights @ op.Reshape(ones, [-1, 1]))
    weights = op.Floor(weights * _GRAIN + 0.5) / _GRAIN
    y = x @ swap_axes(weights) if axis == -1 else weights @ x
    return op.Min(op.Relu(op.Floor(y + 0.5)), 255)
