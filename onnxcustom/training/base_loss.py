"""What all losses share: weighting, averaging, the gradient, and being called alone."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from onnxcustom.autodiff.rules.arithmetic import nonzero
from onnxcustom.autodiff.sweep import backward, lower
from onnxcustom.graph import Value, constant, op, placeholder
from onnxcustom.graph.tensors import cast, mean, total, zeros_like
from onnxcustom.graph.types import Shape
from onnxcustom.runtime import OrtValue, Tensor
from onnxcustom.runtime.buffers import dtype_of, shape_of
from onnxcustom.training.base import BaseLearningOnnx, as_tensor
from onnxcustom.training.operands import as_floats, on_host


class BaseLearningLoss(BaseLearningOnnx):
    """A loss. A subclass writes `loss`.

    Examples
    --------
    >>> from onnxcustom import op
    >>> from onnxcustom.training import BaseLearningLoss
    >>> class Cauchy(BaseLearningLoss):
    ...     def loss(self, prediction, target):
    ...         error = prediction - target
    ...         return op.Log(1 + error * error)
    >>> value, gradient = Cauchy()([[1.0], [3.0]], [[1.0], [2.0]])
    >>> gradient.numpy().tolist()
    [[0.0], [0.5]]
    """

    takes_labels: ClassVar[bool] = False
    """Whether the target holds class numbers, and lacks the last axis of the prediction."""

    def loss(self, prediction: Value, target: Value) -> Value:
        """The loss of each row, or of each element of each row, which are then averaged.

        On tokens or pixels, ignored labels, padding and ``class_weight`` need a loss for each.

        Parameters
        ----------
        prediction : Value
            A batch, with the rows on the first axis. In a classifier it holds the logits.
        target : Value
            In the prediction's shape; or class numbers, if `takes_labels` is set.

        Returns
        -------
        Value
            A formula of the two, in arithmetic and the functions of `onnxcustom.op`.
        """
        raise NotImplementedError

    def check_target(self, target: np.ndarray) -> None:
        """Raise ``ValueError`` for targets that the loss has no meaning for."""

    def target_shape(self, prediction: Shape) -> Shape:
        """The shape of the target that goes with a prediction of this shape."""
        return prediction[:-1] if self.takes_labels else prediction

    def __call__(
        self,
        prediction: Tensor,
        target: Tensor,
        sample_weight: Tensor | None = None,
        *,
        out: tuple[OrtValue, OrtValue] | None = None,
    ) -> tuple[OrtValue, OrtValue]:
        """The weighted mean loss, and its gradient by the prediction.

        Parameters
        ----------
        prediction : array or OrtValue
            A batch, with the rows on the first axis.
        target : array or OrtValue
            Of the shape that `target_shape` gives. Its values are checked, unless it is on a GPU.
        sample_weight : array or OrtValue of shape (n_rows,), optional
            How much each row counts. By default all count alike.
        out : pair of OrtValue, optional
            The buffers to write the results into.

        Returns
        -------
        loss, gradient : OrtValue
        """
        prediction = as_floats("prediction", prediction)
        inputs = {"prediction": prediction, "target": self._as_target(target, prediction)}
        if sample_weight is not None:
            inputs["sample_weight"] = _as_sample_weight(sample_weight, prediction)
        results = self._run(self.graph, inputs, dict(zip(("loss", "gradient"), out or ())))
        return results["loss"], results["gradient"]

    def _as_target(self, data: Any, prediction: Tensor) -> Tensor:
        target = as_tensor(data, None if self.takes_labels else dtype_of(prediction))
        shape = shape_of(prediction)
        if (found := shape_of(target)) != (expected := self.target_shape(shape)):
            raise ValueError(
                f"a prediction of shape {shape} needs a target {expected}, not {found}."
            )
        if (elements := on_host(target)) is not None:
            count = max((2, *shape[-1:]))
            if self.takes_labels and not np.isin(elements, range(count)).all():
                raise ValueError(f"labels must be numbers from 0 to {count - 1}.")
            self.check_target(elements)
        return target

    def graph(self, **inputs: Value) -> Mapping[str, Value]:
        prediction = inputs["prediction"]
        losses = self.loss(prediction, inputs["target"])
        weights = inputs.get("sample_weight")
        if weights is not None and losses.shape[:1] != prediction.shape[:1]:
            raise ValueError("the loss is one number for the batch, so rows cannot be weighted.")
        value = mean(losses) if weights is None else weighted_mean(losses, weights)[0]
        (value,) = lower([value], [prediction])
        (g,) = backward([(value, constant(1, value.dtype))], [prediction])
        return {"loss": value, "gradient": zeros_like(prediction) if g is None else g}

    def example_inputs(self, dtype: Any) -> dict[str, Value]:
        prediction = placeholder(dtype, ["N", "K"])
        target = placeholder(np.int64, ["N"]) if self.takes_labels else Value(prediction.type)
        return {"prediction": prediction, "target": target}


def _as_sample_weight(data: Any, prediction: Tensor) -> Tensor:
    weights, rows = as_tensor(data, dtype_of(prediction)), shape_of(prediction)[:1]
    if (found := shape_of(weights)) != rows:
        raise ValueError(f"sample_weight must have the shape {rows}, not {found}.")
    if (elements := on_host(weights)) is not None and (elements < 0).any():
        raise ValueError("sample_weight must not be negative.")
    return weights


def weighted_mean(losses: Value, weights: Value | None) -> tuple[Value, Value]:
    """The mean of the losses, and the total weight behind it. Weights go with the first axes."""
    if weights is None:
        return mean(losses), cast(op.Squeeze(op.Shape(losses, end=1)), losses.dtype)
    weights = cast(weights, losses.dtype)
    mass = total(weights)
    return total(mean(losses, range(weights.rank, losses.rank)) * (weights / nonzero(mass))), mass
