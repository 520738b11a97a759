"""Penalties on the weights, scaled as in ``SGDRegressor``."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from onnxcustom.autodiff.sweep import backward, lower
from onnxcustom.graph import Value, constant, op, placeholder
from onnxcustom.graph.tensors import total, zeros_like
from onnxcustom.runtime import OrtValue, Tensor
from onnxcustom.training.base import BaseLearningOnnx
from onnxcustom.training.operands import as_floats, like_weight


class BaseLearningPenalty(BaseLearningOnnx):
    """A penalty. A subclass writes `penalty`.

    Examples
    --------
    >>> from onnxcustom import op
    >>> from onnxcustom.training import BaseLearningPenalty
    >>> class NonNegative(BaseLearningPenalty):
    ...     def penalty(self, weight):
    ...         return op.Relu(-weight)
    >>> penalty, gradient = NonNegative()([2.0, -4.0])
    >>> penalty.numpy().item(), gradient.numpy()[1].item()
    (4.0, -1.0)
    """

    from_start: ClassVar[bool] = False
    """If set, `penalty` is given each weight less its starting value, and biases are not spared."""

    def penalty(self, weight: Value) -> Value:
        """What one weight tensor adds to the objective: a scalar, or elements to add up."""
        raise NotImplementedError

    def __call__(
        self,
        weight: Tensor,
        gradient: Tensor | None = None,
        *,
        out: tuple[OrtValue, OrtValue] | None = None,
        start: Tensor | None = None,
    ) -> tuple[OrtValue, OrtValue]:
        """The penalty on one weight, and its gradient.

        Parameters
        ----------
        weight : array or OrtValue
            One weight tensor.
        gradient : array or OrtValue, optional
            The loss's gradient by the weight, which is added to the penalty's.
        out : pair of OrtValue, optional
            The buffers to write the results into.
        start : array or OrtValue, optional
            The weight's starting value, for a penalty that is `from_start`.

        Returns
        -------
        penalty, gradient : OrtValue
        """
        inputs = {"weight": as_floats("weight", weight)}
        if self.from_start != (start is not None):
            raise TypeError(f"{self!r} {'needs' if self.from_start else 'does not take'} start=.")
        if start is not None:
            inputs["start"] = like_weight("start", start, inputs["weight"])
        if gradient is not None:
            inputs["loss_gradient"] = like_weight("gradient", gradient, inputs["weight"])
        results = self._run(self.graph, inputs, dict(zip(("penalty", "gradient"), out or ())))
        return results["penalty"], results["gradient"]

    def graph(self, **inputs: Value) -> Mapping[str, Value]:
        weight = inputs["weight"]
        value = self.penalty(weight - inputs["start"] if self.from_start else weight)
        (value,) = lower([value if value.type.shape == () else total(value)], [weight])
        (g,) = backward([(value, constant(1, value.dtype))], [weight])
        g = zeros_like(weight) if g is None else g
        if "loss_gradient" in inputs:
            g = inputs["loss_gradient"] + g
        return {"penalty": value, "gradient": g}

    def example_inputs(self, dtype: Any) -> dict[str, Value]:
        names = ("weight", "start") if self.from_start else ("weight",)
        return {name: placeholder(dtype, ["N"]) for name in names}


@dataclass(repr=False, eq=False)
class L1(BaseLearningPenalty):
    """``alpha`` times the sum of absolute values.

    It acts through its gradient, so weights come near zero but do not stay exactly there.

    Parameters
    ----------
    alpha : float, default=1e-4
        The strength of the penalty.

    Examples
    --------
    >>> from onnxcustom.training import L1
    >>> penalty, gradient = L1(alpha=0.5)([2.0, -4.0])
    >>> penalty.numpy().item(), gradient.numpy().tolist()
    (3.0, [0.5, -0.5])
    """

    alpha: float = 1e-4
    limits: ClassVar = {"alpha": "[0, inf)"}

    def penalty(self, weight: Value) -> Value:
        return self.alpha * total(abs(weight))


@dataclass(repr=False, eq=False)
class L2(BaseLearningPenalty):
    """``alpha`` times half the sum of squares.

    Parameters
    ----------
    alpha : float, default=1e-4
        The strength of the penalty.

    Examples
    --------
    >>> from onnxcustom.training import L2
    >>> penalty, gradient = L2(alpha=0.5)([2.0, -4.0])
    >>> penalty.numpy().item(), gradient.numpy().tolist()
    (5.0, [1.0, -2.0])
    """

    alpha: float = 1e-4
    limits: ClassVar = {"alpha": "[0, inf)"}

    def penalty(self, weight: Value) -> Value:
        return self.alpha / 2 * op.ReduceSumSquare(weight, keepdims=0)


@dataclass(repr=False, eq=False)
class ElasticNet(BaseLearningPenalty):
    """``l1_ratio`` of `L1`, plus the rest of `L2`.

    Parameters
    ----------
    alpha : float, default=1e-4
        The strength of the penalty.
    l1_ratio : float in [0, 1], default=0.15
        The share of `L1`.

    Examples
    --------
    >>> from onnxcustom.training import ElasticNet
    >>> penalty, gradient = ElasticNet(alpha=0.5, l1_ratio=0.5)([2.0, -4.0])
    >>> penalty.numpy().item(), gradient.numpy().tolist()
    (4.0, [0.75, -1.25])
    """

    alpha: float = 1e-4
    l1_ratio: float = 0.15
    limits: ClassVar = {"alpha": "[0, inf)", "l1_ratio": "[0, 1]"}

    def penalty(self, weight: Value) -> Value:
        l1, l2 = L1(self.alpha * self.l1_ratio), L2(self.alpha * (1 - self.l1_ratio))
        return l1.penalty(weight) + l2.penalty(weight)


@dataclass(repr=False, eq=False)
class Proximal(BaseLearningPenalty):
    """``alpha`` times half the squared distance from the starting weights, biases included.

    It keeps a model near what it knew, as L2-SP does in fine-tuning and FedProx in federated
    learning. A weight starts from the value that it has when the penalty first acts on it: in
    ``fit``, that in the model. That start holds through ``partial_fit``, warm starts, pickles and
    checkpoints. ``set_weights`` makes the given values the start.

    Parameters
    ----------
    alpha : float, default=0.01
        The strength of the penalty.

    Examples
    --------
    >>> from onnxcustom.training import Proximal
    >>> penalty, gradient = Proximal(alpha=0.5)([2.0, -4.0], start=[2.0, -2.0])
    >>> penalty.numpy().item(), gradient.numpy().tolist()
    (1.0, [0.0, -1.0])
    """

    alpha: float = 0.01
    limits: ClassVar = {"alpha": "[0, inf)"}
    from_start: ClassVar = True

    def penalty(self, weight: Value) -> Value:
        return L2(self.alpha).penalty(weight)
