"""The loss of a picture: the mean of a loss for each pixel, plus Dice."""

from __future__ import annotations

import numpy as np

from onnxcustom.graph import Value, op
from onnxcustom.graph.tensors import assume, cast, mask, mean, size, total, transpose, vector
from onnxcustom.tasks.classification import label_loss
from onnxcustom.training import BaseLearningLoss

SMOOTHING = 1.0
"""Pixels that are added to both sides of Dice's ratio."""


def build_losses(
    z: Value, masks: Value, loss: BaseLearningLoss, dice: float, *, is_sigmoid: bool
) -> tuple[Value, Value]:
    """Build each row's loss and the share of its pixels that count, from logits and float masks.

    Dice is by picture, so that no row depends on its batch, and over the classes in the picture.
    """
    rows, width = z.shape[:2]
    sides: tuple[int, int] = masks.shape[1:]  # type: ignore[assignment]
    assert isinstance(width, int)
    if z.shape[2:] != sides:
        z = op.Resize(z, None, None, vector(size(z, 0), width, *sides), mode="linear")
    pixels = sides[0] * sides[1]
    z = transpose(assume(op.Reshape(z, [0, width, pixels]), (rows, width, pixels)), [0, 2, 1])
    masks = op.Reshape(masks, [0, pixels])
    counts = mask(masks >= 0, z)
    truth = mask(op.Equal(op.Unsqueeze(masks, [-1]), np.arange(max(width, 2))), z)
    if is_sigmoid and width > 1:  # each class against the rest
        losses = label_loss(loss, op.Unsqueeze(z, [-1]), cast(truth, np.int64))
    else:
        losses = label_loss(loss, z, cast(op.Relu(masks), np.int64))
    if losses.rank < 2 or losses.shape[1] != pixels:
        raise ValueError(f"{loss!r} must give a value for each pixel, so that some can be ignored.")
    counted = total(counts, [1])
    losses = total(mean(losses, range(2, losses.rank)) * counts, [1]) / op.Max(counted, 1)
    if dice:
        p = op.Sigmoid(z) if is_sigmoid or width == 1 else op.Softmax(z)
        p = (op.Concat(1 - p, p, axis=-1) if width == 1 else p) * op.Unsqueeze(counts, [-1])
        areas = total(truth, [1])
        overlaps = (2 * total(p * truth, [1]) + SMOOTHING) / (total(p, [1]) + areas + SMOOTHING)
        present = mask(areas > 0, z)
        losses += dice * total((1 - overlaps) * present, [1]) / op.Max(total(present, [1]), 1)
    return losses, counted / pixels
