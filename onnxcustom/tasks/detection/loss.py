"""The losses of a detector, with the assignment of cells to boxes that they rest on.

The assignment is task-aligned (Feng et al., TOOD, 2021), the box loss is CIoU (Zheng et al., 2020),
and a distribution over each side has the distribution focal loss (Li et al., 2020).
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from onnxcustom.graph import Value, op
from onnxcustom.graph.tensors import arange, cast, mask, mean, size, softplus, swap_axes, total
from onnxcustom.passes.augmentation import along
from onnxcustom.step.objective import Term
from onnxcustom.tasks.detection.head import SIDES, Cells, channels, fixed, halves

SHARES = {"box": 7.5, "class": 0.5, "sides": 1.5}
CELLS_PER_BOX, IOU_POWER = 10, 6
"""A box gets the cells in it with the highest ``sqrt(score) * iou ** 6``."""
LEAST_IOU = 0.01
"""So that a cell whose box misses altogether can still learn."""
LEAST_VISIBLE = 0.1
"""The share of a box that augmentation has to leave in the picture."""
LEAST_MASS = 0.1
"""What a picture weighs without any box."""
PLAIN_SIDES = 0.1
"""The weight of a side's error in cells, where there is no distribution."""
_TINY = 1e-7


class Truth(NamedTuple):
    """The boxes of a batch, padded to one number for each picture."""

    corners: Value
    """(rows, boxes, 4), in the pixels that the model is given."""
    classes: Value
    """(rows, boxes, classes), with a one for each object's. Padding and crowds have none."""
    crowds: Value
    """The same for crowds."""


class Assignment(NamedTuple):
    corners: Value
    """(rows, 4, cells): the box that each cell is to give, where it has a `weight`."""
    scores: Value
    """(rows, classes, cells): the scores that it is to give."""
    weight: Value
    """(rows, 1, cells): their sum."""
    counts: Value
    """(rows, classes, cells): 0 where a cell lies in a crowd of that class, and else 1."""


def read_truth(y: Value, n_classes: int, moves: Value | None, sides: tuple[int, int]) -> Truth:
    """Read rows of x1, y1, x2, y2, column and crowd, and move them as their pictures have been."""
    corners, column, crowd = (channels(y, *span, axis=2) for span in ((0, 4), (4, 5), (5, 6)))
    low, high = halves(corners, 2)
    if moves is not None:
        start, step = (
            op.Unsqueeze(op.Concat(*pair, axis=1), [1])
            for pair in zip(along(moves, -1), along(moves, -2))
        )
        first, second = (low - start) / step, (high - start) / step
        low, high = op.Min(first, second), op.Max(first, second)
    whole, limit = _area(low, high, 2), np.array(sides[::-1], np.float32)
    low, high = op.Min(op.Relu(low), limit), op.Min(op.Relu(high), limit)
    is_seen = mask(_area(low, high, 2) > LEAST_VISIBLE * whole, y)
    own = mask(abs(column - np.arange(n_classes, dtype=np.float32)) < 0.5, y) * is_seen
    return Truth(op.Concat(low, high, axis=2), own * (1 - crowd), own * crowd)


def assign(cells: Cells, truth: Truth) -> Assignment:
    """Choose the cells that answer for each box. Most tensors here are (rows, boxes, cells)."""
    predicted, scores = op.StopGradient(cells.corners), op.StopGradient(cells.scores)
    points, finest = cells.points * cells.strides, min(cells.layout.strides)
    inside, overlap = [], []
    for axis in (0, 1):
        low, high = (channels(truth.corners, i, i + 1, axis=2) for i in (axis, axis + 2))
        own_low, own_high = (channels(predicted, i, i + 1) for i in (axis, axis + 2))
        # A box that is smaller than a cell still has the nearest one.
        reach = op.Max(high - low, finest * 1.001) / 2
        inside.append(mask(abs(channels(points, axis, axis + 1) - (low + high) / 2) < reach, low))
        overlap.append(op.Relu(op.Min(high, own_high) - op.Max(low, own_low)))
    is_in, shared = inside[0] * inside[1], overlap[0] * overlap[1]
    areas = _area(*halves(truth.corners, 2), 2) + _area(*halves(predicted))
    iou = op.Max(shared / (areas - shared + _TINY), LEAST_IOU)
    is_open = is_in * total(truth.classes, [2], keepdims=True)
    fit = op.Sqrt(op.Max(truth.classes @ scores, 1e-12)) * iou**IOU_POWER * is_open

    count = 1 if cells.layout.is_one_to_one else CELLS_PER_BOX
    _, best = op.TopK.many(2, fit, [min(count, fixed(fit, 2))], axis=2)
    is_near = op.ScatterElements(fit * 0, best, cast(best >= 0, np.float32), axis=2) * is_open
    owner = op.ArgMax(iou * is_near, axis=1)  # of a cell that several boxes want
    is_own = is_near * mask(op.Equal(owner, op.Unsqueeze(arange(size(fit, 1)), [1])), fit)
    # A box's best cell is to be as sure as its best IoU, and the others in proportion.
    fit, iou = fit * is_own, op.ReduceMax(iou * is_own, [2])
    fit = fit / op.Max(op.ReduceMax(fit, [2]), 1e-30) * iou
    wanted = swap_axes(truth.classes) @ fit
    corners = op.GatherElements(swap_axes(truth.corners), op.Tile(owner, [1, 4, 1]), axis=2)
    in_crowd = swap_axes(truth.crowds) @ is_in > 0
    counts = mask(~in_crowd | (wanted > 0), fit)
    return Assignment(corners, wanted, total(fit, [1], keepdims=True), counts)


def build_terms(cells: Cells, truth: Truth) -> dict[str, Term]:
    """Build the losses. Each is a sum over a batch's cells, divided by that of their weights."""
    goal = assign(cells, truth)
    losses = {"box": (1 - _complete_iou(cells.corners, goal.corners)) * goal.weight}
    if cells.objectness is None:
        losses["class"] = _log_loss(cells.logits, goal.scores) * goal.counts
    else:
        is_class, counts = mask(goal.scores > 0, goal.scores), op.ReduceMin(goal.counts, [1])
        by_class = total(_log_loss(cells.logits, is_class), [1], keepdims=True) * goal.weight
        counts = op.Max(counts, mask(goal.weight > 0, counts))
        losses["class"] = by_class + _log_loss(cells.objectness, goal.weight) * counts
    if cells.layout.kind == SIDES:
        losses["sides"] = _side_loss(cells, goal.corners) * goal.weight
    mass = total(goal.weight, [1, 2]) + LEAST_MASS
    judged = {"box": cells.corners, "class": cells.scores, "sides": cells.raw}
    return {
        name: Term(judged[name], total(loss, [1, 2]) / mass, SHARES[name], mass)
        for name, loss in losses.items()
    }


def _log_loss(logits: Value, target: Value) -> Value:
    return softplus(logits) - logits * target


def _area(low: Value, high: Value, axis: int = 1) -> Value:
    width, height = _pair(op.Relu(high - low), axis)
    return width * height


def _pair(x: Value, axis: int = 1) -> tuple[Value, Value]:
    return channels(x, 0, 1, axis), channels(x, 1, 2, axis)


def _complete_iou(own: Value, wanted: Value) -> Value:
    (low, high), (true_low, true_high) = halves(own), halves(wanted)
    shared = _area(op.Max(low, true_low), op.Min(high, true_high))
    iou = shared / (_area(low, high) + _area(true_low, true_high) - shared + _TINY)
    hull = op.Max(high, true_high) - op.Min(low, true_low)
    gap = (low + high - true_low - true_high) / 2
    gap, hull = (total(x * x, [1], keepdims=True) for x in (gap, hull))
    turn = _slant(true_high - true_low) - _slant(high - low)
    shape = 4 / np.pi**2 * turn * turn
    return iou - gap / (hull + _TINY) - shape * op.StopGradient(shape / (shape + 1 - iou + _TINY))


def _slant(sizes: Value) -> Value:
    width, height = _pair(op.Max(sizes, 1e-2))
    return op.Atan(width / height)


def _side_loss(cells: Cells, wanted: Value) -> Value:
    low, high = halves(wanted / cells.strides)
    distances = op.Concat(cells.points - low, high - cells.points, axis=1)
    if cells.n_bins == 1:
        return PLAIN_SIDES * mean(abs(cells.raw - distances), [1], keepdims=True)
    distances = op.Unsqueeze(op.Min(op.Relu(distances), cells.n_bins - 1), [3])
    shares = op.Relu(1 - abs(distances - np.arange(cells.n_bins, dtype=np.float32)))
    return -mean(total(shares * op.LogSoftmax(cells.bins, axis=3), [3]), [1], keepdims=True)
