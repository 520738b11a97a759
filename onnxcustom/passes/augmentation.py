"""Random changes of pictures, as nodes of the step, and the same moves for their targets."""

from __future__ import annotations

from collections.abc import Callable, Collection

import numpy as np

from onnxcustom.bundle.pictures import GREY
from onnxcustom.graph import Value, op
from onnxcustom.graph.resampling import centres, resampled
from onnxcustom.graph.tensors import assume, cast, mask, mean, size, vector

KINDS = ("flip", "vertical_flip", "crop", "scale", "shift", "colour")
SMALLEST_CROP = 0.75
"""Of each side."""
MOST_SCALE, MOST_SHIFT, MOST_COLOUR = 0.3, 0.1, 0.3
"""The largest change of the size, of the place, and of the brightness and the saturation."""
Draw = Callable[[Value], Value]
"""Gives a new number from 0 to 1 for each element of a tensor."""
_FLIPS = {-1: "flip", -2: "vertical_flip"}


def draw_moves(x: Value, kinds: Collection[str] = (), draw: Draw | None = None) -> Value:
    """Draw where each of the pictures goes, as (start, step) along x and then along y.

    The point u of the new picture shows the old one's ``start + step * u``. A flip is a window that
    is read backwards. Without `kinds`, nothing moves.
    """
    rows, moves = op.ConstantOfShape(vector(size(x, 0), 1)), []
    spread = (lambda most: most * (2 * draw(rows) - 1)) if draw else (lambda most: rows)
    zoom = 1 + spread(MOST_SCALE) if "scale" in kinds else None
    for axis, flip in _FLIPS.items():
        length, start, step = x.shape[axis], rows, rows + 1
        assert isinstance(length, int)
        if draw and "crop" in kinds:
            step = 1 - (1 - SMALLEST_CROP) * draw(rows)
            start = (1 - step) * length * draw(rows)
        if zoom is not None:
            start, step = start + step * length * (1 - 1 / zoom) / 2, step / zoom
        if "shift" in kinds:
            start = start + step * length * spread(MOST_SHIFT)
        if draw and flip in kinds:
            is_flipped = mask(draw(rows) < 0.5, step)
            start, step = start + is_flipped * step * length, (1 - 2 * is_flipped) * step
        moves += [start, step]
    return assume(op.Concat(*moves, axis=1), (x.shape[0], 4))


def along(moves: Value, axis: int) -> tuple[Value, Value]:
    """Return the start and the step along axis -1 or -2 of the pictures, each as (rows, 1)."""
    first = 0 if axis == -1 else 2
    return op.Gather(moves, [first], axis=1), op.Gather(moves, [first + 1], axis=1)


def augmented(x: Value, moves: Value, kinds: Collection[str], draw: Draw) -> Value:
    """Change uint8 pictures with the channels first. What comes in from outside is grey."""
    y = cast(x, np.float32)
    if "colour" in kinds:
        rows = op.ConstantOfShape(vector(size(x, 0), 1, 1, 1))
        brightness, saturation = (1 + MOST_COLOUR * (2 * draw(rows) - 1) for _ in range(2))
        grey = mean(y, [1], keepdims=True)
        y = op.Min(op.Relu(op.Round(brightness * (grey + saturation * (y - grey)))), 255)
    leaves = not {"scale", "shift"}.isdisjoint(kinds)
    for axis, flip in _FLIPS.items():
        if not (leaves or flip in kinds or "crop" in kinds):
            continue
        length = x.shape[axis]
        assert isinstance(length, int)
        start, step = (op.Reshape(value, [0, 1, 1, 1]) for value in along(moves, axis))
        places = start + step * op.Reshape(centres(length), [-1, 1])
        y = resampled(y, axis, places, step)
        if leaves:
            places = places if axis == -2 else op.Reshape(places, [0, 1, 1, length])
            y = op.Where((places > 0) & (places < length), y, GREY)
    return assume(cast(y, np.uint8), x.shape)
