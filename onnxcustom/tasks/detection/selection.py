"""Choosing a picture's detections among the boxes of all its cells, in nodes of opset 11."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from onnxcustom.graph import Value, constant, op
from onnxcustom.graph.tensors import Size, cast, transpose, vector
from onnxcustom.tasks.detection.head import fixed, side

MOST_DETECTIONS = 300


class Detections(NamedTuple):
    """As many for each picture, the surest first. Those that only pad have a score of 0."""

    boxes: Value
    """(rows, count, 4)."""
    scores: Value
    columns: Value


def best(corners: Value, scores: Value, count: int = MOST_DETECTIONS) -> Detections:
    """Take the highest scores of any cell and class, as a head without NMS is served."""
    n_classes = side(scores, 1)
    flat = op.Reshape(transpose(scores, [0, 2, 1]), [0, -1])
    top, places = op.TopK.many(2, flat, _at_most(count, side(scores, 2)), axis=1)
    cells = places / n_classes
    return Detections(_boxes_at(corners, cells), top, places - cells * n_classes)


def suppressed(
    corners: Value,
    scores: Value,
    confidence: float,
    iou: float,
    count: int = MOST_DETECTIONS,
    *,
    across_classes: bool = False,
) -> Detections:
    """Give each cell its best class, and drop the boxes that overlap a surer one of that class."""
    columns = op.ArgMax(scores, axis=1)
    rivals = top = op.GatherElements(scores, columns, axis=1)
    if not across_classes:
        numbers = constant(np.arange(fixed(scores)).reshape(-1, 1), np.int64)
        rivals = top * cast(op.Equal(columns, numbers), np.float32)
    limits = [count], *(constant([x], np.float32) for x in (iou, confidence))
    kept = op.Gather(
        op.NonMaxSuppression(transpose(corners, [0, 2, 1]), rivals, *limits), [0, 2], axis=1
    )
    top = op.Reshape(top, [0, -1])
    top = op.ScatterND(top * 0, kept, op.GatherND(top, kept))
    top, cells = op.TopK.many(2, top, _at_most(count, side(scores, 2)), axis=1)
    columns = op.GatherElements(op.Reshape(columns, [0, -1]), cells, axis=1)
    return above(Detections(_boxes_at(corners, cells), top, columns), 0)


def above(found: Detections, confidence: float) -> Detections:
    """Turn the detections that are no surer than this into zeros."""
    is_kept = found.scores > confidence
    ones = cast(is_kept, np.float32)
    return Detections(
        found.boxes * as_column(ones), found.scores * ones, found.columns * cast(is_kept, np.int64)
    )


def final(
    corners: Value, scores: Value, confidence: float, iou: float, is_one_to_one: bool
) -> Detections:
    """Choose the detections that ``predict`` gives."""
    if is_one_to_one:
        return above(best(corners, scores), confidence)
    return suppressed(corners, scores, confidence, iou)


def as_column(x: Value) -> Value:
    return op.Reshape(x, [0, -1, 1])


def _at_most(count: int, cells: Size) -> Value:
    if isinstance(cells, int):
        return vector(min(count, cells))
    return op.Where(cells < count, cells, vector(count))


def _boxes_at(corners: Value, cells: Value) -> Value:
    places = op.Expand(as_column(cells), [1, 1, 4])
    return op.GatherElements(transpose(corners, [0, 2, 1]), places, axis=1)
