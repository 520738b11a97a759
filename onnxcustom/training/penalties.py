"""Penalties on the weights, scaled as in ``SGDRegressor``. Biases are not penalised."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from onnxcustom.autodiff.sweep import backward, lower
from onnxcustom.graph import Value, constant, op, placeholder
from onnxcustom.graph.tensors import total, zeros_like
from onnxcustom.runtime import OrtValue, Tensor
from onnxcustom.training.base import BaseLearningOnnx, as_tensor


class BaseLearningPenalty(BaseLearningOnnx):
    """A penalty. A subclass writes `penalty`.

    Examples
    --------
    >>> from onnxcustom.training import L2
    >>> value, gradient = L2(alpha=0.5)([2.0, -4.0])
    >>> float(value.numpy()), gradient.numpy().tolist()
    (5.0, [1.0, -2.0])
    """

    def penalty(self, weight: Value) -> Value:
        """What one weight tensor adds to the objective, as a scalar."""
        raise NotImplementedError

    def __call__(
        self,
        weight: Tensor,
        gradient: Tensor | None = None,
        *,
        out: tuple[OrtValue, OrtValue] | None = None,
    ) -> tuple[OrtValue, OrtValue]:
        """The penalty, and its gradient, which is added to the loss's `gradient` if given."""
        inputs = {"weight": as_tensor(weight)}
        if gradient is not None:
            inputs["loss_gradient"] = as_tensor(gradient)
        results = self._run(self.graph, inputs, dict(zip(("penalty", "gradient"), out or ())))
        return results["penalty"], results["gradient"]

    def graph(self, **inputs: Value) -> Mapping[str, Value]:
        weight = inputs["weight"]
        (value,) = lower([self.penalty(weight)], [weight])
        (g,) = backward([(value, constant(1, value.dtype))], [weight])
        g = zeros_like(weight) if g is None else g
        if "loss_gradient" in inputs:
            g = inputs["loss_gradient"] + g
        return {"penalty": value, "gradient": g}

    def example_inputs(self, dtype: Any) -> dict[str, Value]:
        return {"weight": placeholder(dtype, ["N"])}


@dataclass(repr=False, eq=False)
class L1(BaseLearningPenalty):
    """``alpha`` times the sum of absolute values."""

    alpha: float = 1e-4
    limits: ClassVar = {"alpha": "[0, inf)"}

    def penalty(self, weight: Value) -> Value:
        return self.alpha * total(abs(weight))


@dataclass(repr=False, eq=False)
class L2(BaseLearningPenalty):
    """``alpha`` times half the sum of squares."""

    alpha: float = 1e-4
    limits: ClassVar = {"alpha": "[0, inf)"}

    def penalty(self, weight: Value) -> Value:
        return self.alpha / 2 * op.ReduceSumSquare(weight, keepdims=0)


@dataclass(repr=False, eq=False)
class ElasticNet(BaseLearningPenalty):
    """``l1_ratio`` of `L1`, plus the rest of `L2`."""

    alpha: float = 1e-4
    l1_ratio: float = 0.15
    limits: ClassVar = {"alpha": "[0, inf)", "l1_ratio": "[0, 1]"}

    def penalty(self, weight: Value) -> Value:
        l1, l2 = L1(self.alpha * self.l1_ratio), L2(self.alpha * (1 - self.l1_ratio))
        return l1.penalty(weight) + l2.penalty(weight)
