"""Averages of the weights over training. They agree with ``torch.optim.swa_utils``."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, ClassVar

import numpy as np

from onnxcustom.graph import Value, op, placeholder
from onnxcustom.graph.tensors import cast, mask
from onnxcustom.runtime import OrtValue, Tensor
from onnxcustom.training.base import BaseLearningOnnx, as_tensor, check_number
from onnxcustom.training.operands import as_floats, like_weight


class BaseLearningAverage(BaseLearningOnnx):
    """An average. A subclass writes `share`.

    Examples
    --------
    >>> from onnxcustom.training import BaseLearningAverage
    >>> class Linear(BaseLearningAverage):  # the n-th weights count n times
    ...     def share(self, count):
    ...         return 2 / (count + 2)
    >>> Linear()(average=[1.0], weight=[4.0], count=1).numpy().round(3).tolist()
    [3.0]
    """

    start_epoch: int | None = None
    """If set, weights are taken after each epoch from this one on; otherwise after each step."""

    def share(self, count: Value) -> Value:
        """How much of the average the newest weights make up, after `count` earlier ones."""
        raise NotImplementedError

    def apply(self, average: Value, weight: Value, count: Value) -> Value:
        share = self.share(cast(count, float))
        return average * cast(1 - share, weight.dtype) + weight * cast(share, weight.dtype)

    def __call__(
        self, average: Tensor, weight: Tensor, count: Tensor | int, *, out: OrtValue | None = None
    ) -> OrtValue:
        """The average, with one more weight taken in.

        Parameters
        ----------
        average : array or OrtValue
            The average so far.
        weight : array or OrtValue
            The newest value of the weight.
        count : int or OrtValue
            How many weights the average holds so far.
        out : OrtValue, optional
            The buffer to write the result into.

        Returns
        -------
        OrtValue
        """
        weight = as_floats("weight", weight)
        inputs = {
            "average": like_weight("average", average, weight),
            "weight": weight,
            "count": as_tensor(count, np.int64),
        }
        buffers = None if out is None else {"average_next": out}
        return self._run(self.graph, inputs, buffers)["average_next"]

    def graph(self, **inputs: Value) -> Mapping[str, Value]:
        return {"average_next": self.apply(**inputs)}

    def example_inputs(self, dtype: Any) -> dict[str, Value]:
        tensors = {name: placeholder(dtype, ["N"]) for name in ("average", "weight")}
        return tensors | {"count": placeholder(np.int64)}


@dataclass(repr=False, eq=False)
class EMA(BaseLearningAverage):
    """An exponential moving average, taken after each step.

    It starts as a copy of the weights after the first step.

    Parameters
    ----------
    decay : float in [0, 1), default=0.999
        The share of the average that each step keeps.

    Examples
    --------
    >>> from onnxcustom.training import EMA
    >>> EMA(decay=0.75)(average=[1.0], weight=[5.0], count=10).numpy().tolist()
    [2.0]
    """

    decay: float = 0.999
    limits: ClassVar = {"decay": "[0, 1)"}

    def share(self, count: Value) -> Value:
        return op.Max(mask(count < 1, count), 1 - self.decay)


@dataclass(repr=False, eq=False)
class SWA(BaseLearningAverage):
    """The plain mean of the weights after each epoch.

    Parameters
    ----------
    start_epoch : int, default=1
        The first epoch to be taken in, counted from 1.

    Examples
    --------
    >>> from onnxcustom.training import SWA
    >>> SWA()(average=[1.0], weight=[4.0], count=2).numpy().tolist()
    [2.0]
    """

    start_epoch: int = 1

    def check(self) -> None:
        check_number("SWA's start_epoch", self.start_epoch, "[1, inf)", Integral)

    def share(self, count: Value) -> Value:
        return 1 / (count + 1)
