"""What the last convolutions of a detector mean. The nodes here are alike from opset 11 on."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from onnxcustom.graph import Value, constant, op
from onnxcustom.graph.tensors import Size, arange, cast, transpose, vector

SIDES, ANCHORS, CENTRES = "sides", "anchors", "centres"
"""How a cell gives a box: by the distance to each side, perhaps as a distribution (YOLOv8 and
later); relative to some anchors (YOLOv5); or as an offset and a log of the size (YOLOX)."""
BEFORE_CLASSES = 5
"""A box and its objectness, where those come before the classes."""
_LARGEST_LOG = 10.0


@dataclass(frozen=True)
class Layout:
    """A detector's head, as plain data."""

    kind: str
    levels: Sequence[Sequence[str]]
    """From the finest grid on, the tensors for boxes, objectness and classes, or one for all."""
    strides: Sequence[float]
    anchors: Sequence[Sequence[Sequence[float]]] = ()
    """For each level, the width and the height of each anchor, in pixels."""
    is_one_to_one: bool = False
    """Whether it is served without NMS, so that only one cell may answer for an object."""

    @classmethod
    def of(cls, stored: Mapping[str, Any] | None) -> Layout:
        assert stored is not None
        return cls(**stored)

    @property
    def tensors(self) -> list[str]:
        return [name for level in self.levels for name in level]

    @property
    def n_anchors(self) -> int:
        return len(self.anchors[0]) if self.kind == ANCHORS else 1

    @property
    def first_class(self) -> int:
        """Where the classes start among the channels of one anchor."""
        return BEFORE_CLASSES if self.kind == ANCHORS else 0


class Cells:
    """A head's results for all the cells of all its grids, each as (rows, channels, cells)."""

    def __init__(self, layout: Layout, tensor: Callable[[str], Value]) -> None:
        self.layout = layout
        self.levels = [[cast(tensor(k), np.float32) for k in level] for level in layout.levels]
        parts = [_joined([self._flat(x) for x in role]) for role in zip(*self.levels)]
        if layout.kind == ANCHORS:
            parts = [channels(parts[0], *span) for span in ((0, 4), (4, 5), (5, None))]
        self.raw, self.logits = parts[0], parts[-1]
        self.objectness = parts[1] if len(parts) == 3 else None
        self.n_classes, self.n_bins = fixed(self.logits), fixed(self.raw) // 4

    def _flat(self, x: Value) -> Value:
        count, width = self.layout.n_anchors, fixed(x)
        if count > 1:
            x = transpose(op.Reshape(x, [0, count, width // count, -1]), [0, 2, 1, 3])
        return op.Reshape(x, [0, width // count, -1])

    def _by_cell(self, make: Callable[[int, Size, Size], Sequence[Any]]) -> Value:
        """Give each cell some numbers, which broadcast against (anchors, height, width)."""
        levels = []
        for i, (x, *_) in enumerate(self.levels):
            height, width = side(x, 2), side(x, 3)
            shape: Any = (self.layout.n_anchors, height, width)
            if isinstance(height, int) and isinstance(width, int):
                grids = [np.broadcast_to(n, shape).ravel() for n in make(i, height, width)]
                levels.append(constant([grids], np.float32))
                continue
            numbers = (n if isinstance(n, Value) else np.float32(n) for n in make(i, height, width))
            spread = (op.Reshape(op.Expand(n, vector(*shape)), [1, 1, -1]) for n in numbers)
            levels.append(op.Concat(*spread, axis=1))
        if all(level.const is not None for level in levels):
            return constant(np.concatenate([level.const for level in levels], 2))
        return _joined(levels)

    @cached_property
    def points(self) -> Value:
        """The x and the y of each cell's centre, in cells."""

        def centres(count: Size, *shape: int) -> Any:
            if isinstance(count, int):
                return np.arange(count).reshape(shape) + 0.5
            return op.Reshape(cast(arange(count), np.float32), shape) + 0.5

        return self._by_cell(lambda _, height, width: [centres(width, -1), centres(height, -1, 1)])

    @cached_property
    def strides(self) -> Value:
        return self._by_cell(lambda level, *_: [self.layout.strides[level]])

    @cached_property
    def bins(self) -> Value:
        """The logits of each side's distance, as (rows, 4, cells, bins)."""
        return transpose(op.Reshape(self.raw, [0, 4, self.n_bins, -1]), [0, 1, 3, 2])

    @cached_property
    def corners(self) -> Value:
        """The x1, y1, x2 and y2 of each cell's box, in the pixels that the model is given."""
        raw, points = self.raw, self.points
        if self.layout.kind == SIDES:
            if self.n_bins > 1:
                steps = np.arange(self.n_bins, dtype=np.float32)[:, None]
                raw = op.Reshape(op.Softmax(self.bins, axis=3) @ steps, [0, 4, -1])
            low, high = halves(raw)
            return op.Concat(points - low, points + high, axis=1) * self.strides
        if self.layout.kind == ANCHORS:
            shift, root = halves(2 * op.Sigmoid(raw))
            anchors = np.transpose(self.layout.anchors, (0, 2, 1))[..., None, None]
            centre, size = (
                points + (shift - 1),
                root * root * self._by_cell(lambda i, *_: anchors[i]),
            )
        else:
            shift, logs = halves(raw)
            centre, size = points + (shift - 0.5), op.Exp(op.Min(logs, _LARGEST_LOG)) * self.strides
        centre = centre * self.strides
        return op.Concat(centre - size / 2, centre + size / 2, axis=1)

    @cached_property
    def scores(self) -> Value:
        scores = op.Sigmoid(self.logits)
        return scores if self.objectness is None else scores * op.Sigmoid(self.objectness)


def side(x: Value, axis: int) -> Size:
    """Give the size of an axis, without the attributes that Shape gained in opset 15."""
    known = x.shape[axis]
    return known if isinstance(known, int) else op.Gather(op.Shape(x), [axis])


def channels(x: Value, start: int, end: int | None, axis: int = 1) -> Value:
    return op.Slice(x, [start], [x.shape[axis] if end is None else end], [axis])


def halves(boxes: Value, axis: int = 1) -> tuple[Value, Value]:
    """Part four channels into the first two and the last two."""
    return channels(boxes, 0, 2, axis), channels(boxes, 2, 4, axis)


def _joined(levels: Sequence[Value]) -> Value:
    return op.Concat(*levels, axis=2)


def fixed(x: Value, axis: int = 1) -> int:
    """Give the size of an axis that cannot vary; by default that of the channels."""
    known = x.shape[axis]
    assert isinstance(known, int)
    return known
