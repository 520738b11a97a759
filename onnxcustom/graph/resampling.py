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


def _lanczos(distance: Value) -> Value:
    """A sinc in a window of three lobes."""
    angle = np.pi * op.Max(distance, 1e-4)
    return cast(distance < 3, np.float32) * op.Sin(angle) * op.Sin(angle / 3) * 3 / (angle * angle)


_SMOOTHING: dict[str, Callable[[Value], Value]] = {
    "bilinear": _triangle,
    "bicubic": _cubic,
    "lanczos": _lanczos,
}
"""The weight of a pixel by its distance, which counts in new pixels where those are larger."""
UNSMOOTHED = ("nearest", "linear")
"""torchvision's "nearest-exact", and OpenCV's bilinear filter."""
FILTERS = (*_SMOOTHING, *UNSMOOTHED)


def centres(count: Size) -> Value:
    """Return the centres of this many pixels, as a float32 row."""
    if isinstance(count, int):  # so that the size of what is resampled is known
        return constant([np.arange(count) + 0.5], np.float32)
    ones = op.ConstantOfShape(vector(count), value=np.ones(1, np.float32))
    return cast(op.NonZero(ones), np.float32) + 0.5  # Range came with opset 11


def resampled(x: Value, axis: int, new: Value, step: Value, kind: str = "bilinear") -> Value:
    """Resample axis -1 or -2 of float32 pictures, and round to levels from 0 to 255.

    `new` is a column with the centre of each new pixel, and each is `step` old ones long. Both
    broadcast against ``[..., 1, 1]``. A pixel outside the picture gets any level.
    """
    known = x.shape[axis]
    length: Size = known if isinstance(known, int) else op.Gather(op.Shape(x), [x.rank + axis])
    old = centres(length)
    if kind in UNSMOOTHED:
        weights = _triangle(abs(old - (op.Floor(new) + 0.5 if kind == "nearest" else new)))
    else:
        weights = _SMOOTHING[kind](abs(old - new) / op.Max(abs(step), 1))
    weights = weights / op.Max(weights @ op.Reshape(old / old, [-1, 1]), 1e-3)
    weights = op.Floor(weights * _GRAIN + 0.5) / _GRAIN
    y = x @ swap_axes(weights) if axis == -1 else weights @ x
    return op.Min(op.Relu(op.Floor(y + 0.5)), 255)
