"""COCO's mean average precision, the score of a detector."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxcustom.data.boxes import Boxes
from onnxcustom.messages import few

_IOUS = np.linspace(0.5, 0.95, 10)
_RECALLS = np.linspace(0, 1, 101)
_MAX_DETECTIONS = 100  # in a picture, of one class
_FALSE, _TRUE, _IGNORED = 0, 1, 2


def mean_average_precision(
    truths: Sequence[Boxes], predictions: Sequence[Mapping[str, Any]]
) -> float:
    """Average the precision over 101 recalls, the IoUs 0.5 to 0.95, and the classes in `truths`.

    A crowd need not be found, and a detection in one is neither right nor wrong.
    """
    if len(truths) != len(predictions):
        raise ValueError(
            f"y has {len(truths)} rows, but there are predictions for {len(predictions)} "
            "pictures. Give a row for each picture, and None for one with no boxes."
        )
    wanted = [row.labels[~row.crowd] for row in truths if not row.crowd.all()]
    if not wanted:
        raise ValueError("y has no boxes, crowds aside, so there is no mAP. Give some with boxes.")
    classes, counts = np.unique(np.concatenate(wanted), return_counts=True)
    judged = [_judge(truth, found, classes) for truth, found in zip(truths, predictions)]
    labels, scores, verdicts = map(np.concatenate, zip(*judged))
    order = np.lexsort((-scores, labels))
    by_class = np.split(verdicts[order], np.searchsorted(labels[order], range(1, len(classes))))
    return float(np.mean(list(map(_average_precision, by_class, counts))))


def _judge(
    truth: Boxes, found: Mapping[str, Any], classes: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the class number, the score and the verdict at each IoU of a picture's detections."""
    labels, scores = _numbered(found["labels"], classes), np.asarray(found["scores"], np.float64)
    order = np.lexsort((-scores, labels))
    ranks = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
    order = order[(ranks < _MAX_DETECTIONS) & (labels[order] >= 0)]
    boxes = np.asarray(found["boxes"], np.float64).reshape(-1, 4)[order]
    overlaps = _overlaps(boxes, truth) * (labels[order, None] == _numbered(truth.labels, classes))
    in_crowd = overlaps[:, truth.crowd].max(axis=1, initial=0)[:, None] >= _IOUS
    verdicts = np.where(in_crowd, _IGNORED, _FALSE).astype(np.int8)
    # Reversed, because COCO takes the last of the boxes that fit equally well.
    verdicts[_match(overlaps[:, ~truth.crowd][:, ::-1])] = _TRUE
    return labels[order], scores[order], verdicts


def _numbered(labels: Any, classes: np.ndarray) -> np.ndarray:
    """Find each label in the sorted classes. One that is not there gets -1."""
    if not (labels := np.asarray(labels)).size:
        return np.empty(0, np.intp)
    if isinstance(labels[0], str) != isinstance(classes[0], str):
        raise ValueError(
            f"y has the labels {few(classes)}, but the detector gives {few(np.unique(labels))}. "
            "Label y in the same way: with names, or with numbers."
        )
    places = np.searchsorted(classes, labels).clip(max=len(classes) - 1)
    return np.where(classes[places] == labels, places, -1)


def _overlaps(boxes: np.ndarray, truth: Boxes) -> np.ndarray:
    """Compute the IoU of each pair; or, with a crowd, the share of the detection that is in it."""

    def area(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        sides = np.maximum(ends - starts, 0)
        return sides[..., 0] * sides[..., 1]

    a, b = boxes[:, None], truth.boxes
    shared = area(np.maximum(a[..., :2], b[:, :2]), np.minimum(a[..., 2:], b[:, 2:]))
    own = area(a[..., :2], a[..., 2:])
    union = np.where(truth.crowd, own, own + area(b[:, :2], b[:, 2:]) - shared)
    return np.divide(shared, union, out=np.zeros_like(shared), where=shared > 0)


def _match(overlaps: np.ndarray) -> np.ndarray:
    """Give each detection in turn the best box that is still free, at all the IoUs at once."""
    matched = np.zeros((len(overlaps), len(_IOUS)), bool)
    free = np.ones((len(_IOUS), overlaps.shape[1]), bool)
    for detection in np.flatnonzero((overlaps >= _IOUS[0]).any(axis=1)):
        offered = overlaps[detection] * free
        hits = matched[detection] = offered.max(axis=1) >= _IOUS
        free[hits, offered.argmax(axis=1)[hits]] = False
    return matched


def _average_precision(verdicts: np.ndarray, count: int) -> float:
    """Average the precision of one class with `count` boxes. The best detections come first."""
    total = 0.0
    for column in verdicts.T:
        found = np.cumsum(column[column != _IGNORED] == _TRUE)
        precision = np.append(found / np.arange(1, len(found) + 1), 0)
        best_from_here = np.maximum.accumulate(precision[::-1])[::-1]
        total += best_from_here[np.searchsorted(found / count, _RECALLS)].mean()
    return total / len(_IOUS)
