"""From a picture's own pixels to the model's and back: masks go in, and decisions come out."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnxcustom.bundle.pictures import Pair, Resizing
from onnxcustom.graph import Value, op
from onnxcustom.graph.resampling import centres
from onnxcustom.graph.tensors import assume, cast, mask
from onnxcustom.passes.augmentation import along

NO_CLASS = -1
_BAND = 1 << 22
"""The most scores that are held at a picture's own size."""


def place_mask(columns: np.ndarray, resizing: Resizing) -> np.ndarray:
    """Lay a mask where the model sees its picture, by the nearest pixel. Padding has no class."""
    placed, picks, window = np.full(resizing.size, NO_CLASS, np.int32), [], []
    for own, (length, offset) in zip(columns.shape, resizing.lay_out(*columns.shape)):
        picks.append((2 * np.arange(length) + 1) * own // (2 * length))
        window.append(slice(offset, offset + length))
    placed[tuple(window)] = columns[np.ix_(*picks)]
    return placed


def move_masks(masks: Value, moves: Value) -> Value:
    """Move float masks as augmentation has moved their pictures. What comes in has no class."""
    sides: Any = masks.shape[1:]
    height, width = sides
    picks, inside = [], []
    for axis, length, shape in zip((-2, -1), sides, ([0, -1, 1], [0, 1, -1])):
        start, step = along(moves, axis)
        places = op.Reshape(start + step * centres(length), shape)
        picks.append(cast(op.Min(op.Relu(op.Floor(places)), length - 1), np.int32))
        inside.append(mask((places > 0) & (places < length), masks))
    flat = op.Reshape(picks[0] * width + picks[1], [0, height * width])
    moved = op.GatherElements(op.Reshape(masks, [0, height * width]), flat, axis=1)
    moved = op.Reshape(moved, [0, height, width])
    return assume((moved - NO_CLASS) * inside[0] * inside[1] + NO_CLASS, masks.shape)


def decide(logits: np.ndarray, size: Pair, resizing: Resizing) -> np.ndarray:
    """Choose the channel of each of a picture's own pixels, from logits of (classes, h, w)."""
    taps = []
    for own, side, cells, layout in zip(
        size, resizing.size, logits.shape[1:], resizing.lay_out(*size)
    ):
        length, offset, count = np.array([*layout, own], np.float32)
        places = _locate(
            np.arange(own, dtype=np.float32) + 0.5, length / count, offset, cells / side
        )
        places = np.clip(places, 0, cells - 1)
        before = np.floor(places)
        taps.append(
            (before.astype(int), np.minimum(before + 1, cells - 1).astype(int), places - before)
        )
    (above, below, down), (left, right, across) = taps
    wide = _blend(logits.take(left, 2), logits.take(right, 2), across)
    columns, band = np.empty(size, np.int32), max(1, _BAND // (len(logits) * size[1]))
    for rows in (slice(start, start + band) for start in range(0, size[0], band)):
        z = _blend(wide[:, above[rows]], wide[:, below[rows]], down[rows, None])
        columns[rows] = z[0] > 0 if len(z) == 1 else z.argmax(0)
    return columns


def build_decisions(z: Value, pixels: Value, cells: Pair, resizing: Resizing) -> Value:
    """Do as `decide` for a batch of raw pictures, in operators that every opset has alike."""
    sides = [op.Gather(op.Shape(pixels), [axis]) for axis in (1, 2)]
    height, width = (cast(side, np.float64) for side in sides)
    layout = resizing.lay_out(height, width, lambda n: cast(cast(n, np.int64), np.float64))
    is_binary = z.shape[1] == 1
    for i in (1, 0):
        length, offset, count = (cast(n, np.float32) for n in (*layout[i], sides[i]))
        own = op.Reshape(centres(sides[i]), [-1])
        places = _locate(own, length / count, offset, cells[i] / resizing.size[i])
        places = op.Min(op.Relu(places), cells[i] - 1)
        before = op.Floor(places)
        picks = before, op.Min(before + 1, cells[i] - 1)
        a, b = (op.Gather(z, cast(pick, np.int64), axis=2 + i) for pick in picks)
        z = _blend(a, b, places - before if i else op.Reshape(places - before, [-1, 1]))
    if is_binary:
        return cast(op.Gather(z, 0, axis=1) > 0, np.int64)
    return op.ArgMax(z, axis=1, keepdims=0)


def _locate(own: Any, scale: Any, offset: Any, density: float) -> Any:
    """Find where the centres of a picture's pixels lie among those of the logits."""
    return (own * scale + offset) * density - 0.5


def _blend(a: Any, b: Any, share: Any) -> Any:
    return a + (b - a) * share
