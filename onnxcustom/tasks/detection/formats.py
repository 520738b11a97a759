"""The outputs that detectors are exported with, each built from the cells of a head."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxcustom.graph import Value, op
from onnxcustom.graph.tensors import cast, transpose, vector
from onnxcustom.tasks.detection.head import ANCHORS, CENTRES, Cells, Layout, channels, halves, side
from onnxcustom.tasks.detection.selection import as_column, best, suppressed

Format = Sequence[Any]
"""The name of a way to end a model, and its arguments."""


def list_dense(layout: Layout) -> list[Format]:
    """List the formats that have an entry for each cell."""
    codings = ["centre and size", "corners", *["raw"] * (layout.kind == CENTRES)]
    objectness = [True, False] if len(layout.levels[0]) == 2 else [True]
    return [
        ("dense", coding, has_objectness, is_last)
        for coding in codings
        for has_objectness in objectness
        for is_last in (False, True)
    ]


def list_levels(layout: Layout) -> list[Format]:
    """List the raw grids that old exports of YOLOv5 give beside their boxes."""
    return [("level", i) for i in range(len(layout.levels)) if layout.kind == ANCHORS]


def build(cells: Cells, name: str, *arguments: Any) -> Value:
    output: Value = _BUILDERS[name](cells, *arguments)
    return output


def _dense(cells: Cells, coding: str, has_objectness: bool, has_channels_last: bool) -> Value:
    boxes = cells.raw if coding == "raw" else cells.corners
    if coding == "centre and size":
        low, high = halves(boxes)
        boxes = op.Concat((low + high) / 2, high - low, axis=1)
    parts = [boxes, op.Sigmoid(cells.logits)]
    if cells.objectness is not None:
        parts.insert(1, op.Sigmoid(cells.objectness))
    elif has_objectness:  # YOLOv6 has a column of ones in its place
        parts.insert(1, channels(cells.raw, 0, 1) * 0 + 1)
    joined = op.Concat(*parts, axis=1)
    return transpose(joined, [0, 2, 1]) if has_channels_last else joined


def _level(cells: Cells, level: int) -> Value:
    (x,) = cells.levels[level]
    shape = vector(0, cells.layout.n_anchors, -1, side(x, 2), side(x, 3))
    return transpose(op.Reshape(x, shape), [0, 1, 3, 4, 2])


def _table(
    cells: Cells,
    count: int | None,
    confidence: float = 0,
    iou: float | None = None,
    across: bool = False,
) -> Value:
    """Give a row of x1, y1, x2, y2, score and class for each detection; with `iou`, after NMS.

    Zeros fill it up to `count` rows. With no count, it has as many as there are cells.
    """
    corners, scores, most = cells.corners, cells.scores, count or np.iinfo(np.int32).max
    if iou is None:
        found = best(corners, scores, most)
    else:
        found = suppressed(corners, scores, confidence, iou, most, across_classes=across)
    columns = cast(found.columns, np.float32)
    table = op.Concat(found.boxes, as_column(found.scores), as_column(columns), axis=2)
    if count is None or table.shape[1] == count:
        return table
    return op.Pad(table, vector(0, 0, 0, 0, count - side(table, 1), 0))


_BUILDERS: dict[str, Any] = {"dense": _dense, "level": _level, "table": _table}
