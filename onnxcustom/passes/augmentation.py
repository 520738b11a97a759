"""Random flips and crops of pictures, as nodes of the step."""

from __future__ import annotations

from collections.abc import Callable, Collection

import numpy as np

from onnxcustom.graph import Value, op
from onnxcustom.graph.resampling import centres, resampled
from onnxcustom.graph.tensors import assume, cast, mask, size, vector

KINDS = ("flip", "vertical_flip", "crop")
SMALLEST_CROP = 0.75
"""Of each side."""


def augmented(x: Value, kinds: Collection[str], draw: Callable[[Value], Value]) -> Value:
    """uint8 pictures with the channels first, each changed in its own way.

    `draw` gives a new number from 0 to 1 for each element of a tensor. A flip is a window that is
    read backwards, so one product along each axis does all.
    """
    rows = op.ConstantOfShape(vector(size(x, 0), 1, 1, 1))
    y = cast(x, np.float32)
    for axis, flip in ((-1, "flip"), (-2, "vertical_flip")):
        if flip not in kinds and "crop" not in kinds:
            continue
        length = x.shape[axis]
        assert isinstance(length, int)
        start, step = rows, rows + 1
        if "crop" in kinds:
            step = 1 - (1 - SMALLEST_CROP) * draw(rows)
            start = (1 - step) * length * draw(rows)
        if flip in kinds:
            is_flipped = mask(draw(rows) < 0.5, step)
            start, step = start + is_flipped * step * length, (1 - 2 * is_flipped) * step
        y = resampled(y, axis, start + step * op.Reshape(centres(length), [-1, 1]), step)
    return assume(cast(y, np.uint8), x.shape)
