"""Fitting one of a model's tensors to numbers."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from onnxcustom.data.arrays import as_numbers, check_cast
from onnxcustom.data.deferred import LARGE, as_type, blocks
from onnxcustom.data.rows import Arrays, target_key
from onnxcustom.graph import Value
from onnxcustom.graph.tensors import reshape
from onnxcustom.step.network import Network
from onnxcustom.step.objective import Term
from onnxcustom.stored.pickling import stored_task
from onnxcustom.training import BaseLearningLoss


@stored_task
@dataclass(frozen=True, eq=False)
class Regression:
    output: str
    loss: BaseLearningLoss
    dtype: str
    row: tuple[int, ...]
    """The shape of a row of the target, on the first X."""
    given: tuple[int, ...]
    """The shape of a row of the first y, which predictions are given back in."""

    @classmethod
    def of(cls, network: Network, output: str, loss: BaseLearningLoss, y: np.ndarray) -> Regression:
        prediction = _prediction(network, output)
        row: Any = loss.target_shape((len(y), *network.row_shape(prediction)))[1:]
        return cls(output, loss, prediction.dtype.str, row, y.shape[1:])

    def encode(self, y: np.ndarray) -> Arrays:
        # Axes of size 1 may come and go. Nothing else may, or y would be broadcast or scrambled.
        sizes, wanted = ([n for n in shape if n != 1] for shape in (y.shape[1:], self.row))
        if y.ndim - 1 != len(self.row) and len(sizes) == len(wanted):
            y = y.reshape(len(y), *(1 if n == 1 else sizes.pop(0) for n in self.row))
        check_cast(y, np.dtype(self.dtype), "y")
        for part in blocks(y):
            self.loss.check_target(part)
        return {target_key(): as_type(y, self.dtype)}

    def decode(self, prediction: np.ndarray) -> np.ndarray:
        if prediction.ndim - 1 == len(self.given) or prediction[0].size != math.prod(self.given):
            return prediction
        return prediction.reshape(len(prediction), *self.given)

    def predictions(self, network: Network) -> dict[str, Value]:
        return {"prediction": _prediction(network, self.output)}

    def terms(self, network: Network, data: Mapping[str, Value]) -> dict[str, Term]:
        prediction, target = _prediction(network, self.output), data[target_key()]
        shape = self.loss.target_shape(prediction.shape)
        target = network.fitting(target, prediction, shape, self.output)
        return {self.output: Term(prediction, self.loss.loss(prediction, target))}


def _prediction(network: Network, output: str) -> Value:
    value = network.by_row(network.tensor(output), output)
    return reshape(value, -1, 1) if value.rank == 1 else value


def read_numbers(y: Any) -> Any:
    array = as_numbers(y, "y")
    if sparse.issparse(array):
        return array.toarray()
    return np.asarray(array) if array.ndim == 1 or array.nbytes < LARGE else array
