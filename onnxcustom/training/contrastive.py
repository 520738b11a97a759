"""Losses that judge embeddings by how near they lie to each other."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np

from onnxcustom.autodiff.rules.arithmetic import nonzero
from onnxcustom.graph import Value, op, placeholder
from onnxcustom.graph.tensors import arange, mask, reshape, size, swap_axes, total
from onnxcustom.graph.types import Shape
from onnxcustom.training.base_loss import BaseLearningLoss

Supervision = Literal["matches", "similarities", "labels"]
"""What the rows say: that their first two items match, how alike two are, or an item's class."""

_FAR = 1e30
"""Taken off a score, it leaves no share in a softmax. Infinity would give NaN times zero."""


class EmbeddingLoss(BaseLearningLoss):
    """A loss of `OnnxEmbedder`. Its prediction is (rows, items, features), or (rows, features)."""

    supervision: ClassVar[Supervision]
    least_items: ClassVar[int]
    compares_rows: ClassVar[bool] = True
    """Whether a row's loss depends on the other rows of its batch."""

    def takes(self, items: int) -> bool:
        """Whether a row may have this many items."""
        is_open = self.supervision == "matches"
        return items >= self.least_items if is_open else items == self.least_items

    def target_shape(self, prediction: Shape) -> Shape:
        items = prediction[1] if len(prediction) == 3 else 1
        if len(prediction) != len(self._layout) or (
            isinstance(items, int) and not self.takes(items)
        ):
            raise ValueError(
                f"{type(self).__name__} needs vectors of the shape {self._layout}, with "
                f"{self.least_items} item(s) in a row, not {prediction}."
            )
        return prediction[: 2 if self.supervision == "matches" else 1]

    def example_inputs(self, dtype: Any) -> dict[str, Value]:
        prediction = placeholder(dtype, self._layout)
        target = placeholder(dtype, self.target_shape(prediction.shape))
        return {"prediction": prediction, "target": target}

    @property
    def _layout(self) -> list[Any]:
        items = "items" if self.supervision == "matches" else self.least_items
        return ["rows", "features"] if items == 1 else ["rows", items, "features"]


@dataclass(repr=False, eq=False)
class InfoNCE(EmbeddingLoss):
    """The log loss of picking an anchor's positive among the batch's positives and negatives.

    It is sentence-transformers' ``MultipleNegativesRankingLoss``, but for duplicates: neither a
    copy of the anchor nor a positive of the same anchor counts as its negative. The prediction
    holds the vectors of each row's anchor, positive and any negatives. The target has a number for
    each of them, which is the same for copies.

    Parameters
    ----------
    temperature : float, default=0.05
        The cosines are divided by it. It is one over sentence-transformers' ``scale``.

    Examples
    --------
    >>> from onnxcustom.training import InfoNCE
    >>> pairs = [[[1.0, 0.0], [1.0, 0.0]], [[0.0, 1.0], [0.0, 1.0]]]
    >>> loss, gradient = InfoNCE(temperature=1.0)(pairs, [[0, 1], [2, 3]])
    >>> loss.numpy().round(3).item()
    0.313
    """

    temperature: float = 0.05
    limits: ClassVar = {"temperature": "(0, inf)"}
    supervision: ClassVar = "matches"
    least_items: ClassVar = 2

    def loss(self, prediction: Value, target: Value) -> Value:
        vectors = unit(prediction)
        candidates = reshape(_from_item(vectors, 1), -1, size(vectors, 2))
        scores = _item(vectors, 0) @ swap_axes(candidates) / self.temperature

        anchors, positives = _item(target, 0), _item(target, 1)
        others = reshape(_from_item(target, 1), -1)
        numbers = arange(size(scores, 1))
        is_own = _equal(arange(size(scores, 0)) * (size(target, 1) - 1), numbers, scores)
        answers = _equal(anchors, anchors, scores) @ _equal(positives, others, scores)
        is_duplicate = op.Min(answers + _equal(anchors, others, scores), 1) * (1 - is_own)
        return -total(op.LogSoftmax(scores - _FAR * is_duplicate, axis=-1) * is_own, [1])


@dataclass(repr=False, eq=False)
class CoSENT(EmbeddingLoss):
    """Orders the cosines of a batch's pairs as their similarities are ordered.

    It is sentence-transformers' ``CoSENTLoss``. The prediction holds the two vectors of each pair,
    and the target their similarity, on any scale. It is one number for the whole batch, so rows
    cannot be weighted.

    Parameters
    ----------
    temperature : float, default=0.05
        The cosines are divided by it. It is one over sentence-transformers' ``scale``.

    Examples
    --------
    >>> from onnxcustom.training import CoSENT
    >>> pairs = [[[1.0, 0.0], [1.0, 0.0]], [[1.0, 0.0], [0.0, 1.0]]]
    >>> loss, gradient = CoSENT(temperature=1.0)(pairs, [5.0, 2.0])
    >>> loss.numpy().round(3).item()
    0.313
    """

    temperature: float = 0.05
    limits: ClassVar = {"temperature": "(0, inf)"}
    supervision: ClassVar = "similarities"
    least_items: ClassVar = 2

    def loss(self, prediction: Value, target: Value) -> Value:
        vectors = unit(prediction)
        scores = total(_item(vectors, 0) * _item(vectors, 1), [1]) / self.temperature
        is_not_less = mask(op.Unsqueeze(target, [1]) >= target, scores)
        excesses = reshape(op.Unsqueeze(scores, [1]) - scores - _FAR * is_not_less, -1)
        # log(1 + sum(exp(excesses))), with no overflow
        padded = op.Concat(np.zeros(1, scores.dtype), excesses, axis=0)
        return -op.Gather(op.LogSoftmax(padded, axis=0), 0)


@dataclass(repr=False, eq=False)
class Triplet(EmbeddingLoss):
    """How far a negative is from lying ``margin`` farther from the anchor than the positive.

    It is sentence-transformers' ``TripletLoss``, with its defaults, averaged over a row's
    negatives. The prediction and the target are those of `InfoNCE`, with at least one negative.

    Parameters
    ----------
    margin : float, default=5.0
        Vectors of unit length are at most 2 apart, so for them take something like 0.5.
    distance : {"euclidean", "cosine"}, default="euclidean"
        "cosine" is one minus the cosine.

    Examples
    --------
    >>> from onnxcustom.training import Triplet
    >>> loss, gradient = Triplet(margin=2.0)([[[0.0, 0.0], [3.0, 0.0], [0.0, 4.0]]], [[0, 1, 2]])
    >>> loss.numpy().round(3).item()
    1.0
    """

    margin: float = 5.0
    distance: str = "euclidean"
    limits: ClassVar = {"margin": "[0, inf)"}
    supervision: ClassVar = "matches"
    least_items: ClassVar = 3
    compares_rows: ClassVar = False

    def check(self) -> None:
        super().check()
        if self.distance not in ("euclidean", "cosine"):
            raise ValueError(
                f"Triplet's distance must be 'euclidean' or 'cosine', not {self.distance!r}."
            )

    def loss(self, prediction: Value, target: Value) -> Value:
        vectors = unit(prediction) if self.distance == "cosine" else prediction
        anchor, others = op.Slice(vectors, [0], [1], [1]), _from_item(vectors, 1)
        if self.distance == "cosine":
            distances = 1 - total(anchor * others, [2])
        else:
            squares = total((anchor - others) * (anchor - others), [2])
            distances = op.Sqrt(nonzero(squares)) * mask(squares > 0, squares)
        return op.Relu(op.Slice(distances, [0], [1], [1]) - _from_item(distances, 1) + self.margin)


@dataclass(repr=False, eq=False)
class SupervisedContrastive(EmbeddingLoss):
    """The mean log loss of picking each other item of a row's class among all in the batch.

    The prediction has a vector for each row, and the target a number for its class. A row that is
    alone of its class in the batch has no loss, and serves only as a negative.

    Parameters
    ----------
    temperature : float, default=0.1
        The cosines are divided by it.

    Examples
    --------
    >>> from onnxcustom.training import SupervisedContrastive
    >>> vectors = [[1.0, 0.0], [1.0, 0.0], [0.0, 1.0], [0.0, 1.0]]
    >>> loss, gradient = SupervisedContrastive(temperature=1.0)(vectors, [7, 7, 3, 3])
    >>> loss.numpy().round(3).item()
    0.551
    """

    temperature: float = 0.1
    limits: ClassVar = {"temperature": "(0, inf)"}
    supervision: ClassVar = "labels"
    least_items: ClassVar = 1

    def loss(self, prediction: Value, target: Value) -> Value:
        vectors, numbers = unit(prediction), arange(size(prediction, 0))
        scores = vectors @ swap_axes(vectors) / self.temperature
        is_itself = _equal(numbers, numbers, scores)
        is_positive = _equal(target, target, scores) - is_itself
        chances = op.LogSoftmax(scores - _FAR * is_itself, axis=-1)
        return -total(chances * is_positive, [1]) / nonzero(total(is_positive, [1]))


def unit(x: Value) -> Value:
    """Vectors along the last axis, scaled to length 1. One of zeros stays as it is."""
    return x / op.Sqrt(nonzero(total(x * x, [-1], keepdims=True)))


def _item(x: Value, position: int) -> Value:
    return op.Gather(x, position, axis=1)


def _from_item(x: Value, position: int) -> Value:
    return op.Slice(x, [position], [np.iinfo(np.int64).max], [1])


def _equal(a: Value, b: Value, like: Value) -> Value:
    """A matrix that has a 1 where an element of `a` equals one of `b`."""
    return mask(op.Equal(op.Unsqueeze(a, [1]), b), like)
