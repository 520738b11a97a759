"""Fitting one of a model's tensors to numbers."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.metrics import r2_score

from onnxcustom.analysis.constants import Y_MEAN, Y_STD
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.data.arrays import as_numbers, check_cast, check_length, require_target
from onnxcustom.data.batches import Batches
from onnxcustom.data.deferred import LARGE, as_type, blocks
from onnxcustom.data.rows import Arrays, Rows, joined, target_key
from onnxcustom.graph import Value
from onnxcustom.graph.tensors import reshape
from onnxcustom.models.configuring import REGRESSION, describe_scores, is_served
from onnxcustom.models.recipe import LastLayer
from onnxcustom.step.network import Network
from onnxcustom.step.objective import Term
from onnxcustom.tasks.base import Predictor, Task
from onnxcustom.training import losses

_OF_ANY_UNIT = (
    losses.SquaredError,
    losses.AbsoluteError,
    losses.ElasticError,
    losses.Huber,
    losses.Quantile,
    losses.Poisson,
)
"""The losses that keep their meaning when y is scaled. A user's own may not."""


@dataclass(frozen=True, eq=False)
class Regression(Task):
    dtype: str = "<f4"
    row: tuple[int, ...] = ()
    """The shape of a row of the target, on the first X."""
    given: tuple[int, ...] = ()
    """The shape of a row of the first y, which predictions are given back in."""

    def with_loss(self, loss: Any) -> Self:
        if (task := super().with_loss(loss)).loss.takes_labels:
            raise ValueError(f"{task.loss!r} is a loss for classes. Use it with OnnxClassifier.")
        return task

    def read_target(self, X: Any, y: Any) -> Any:
        require_target("OnnxRegressor", y)
        return read_numbers(y)

    def last_layer(self, y: Any, classes: Any, rank: int) -> LastLayer:
        link = "exp" if isinstance(self.loss, losses.Poisson) else "identity"
        return LastLayer(math.prod(y.shape[rank - 1 :]), link)

    def quantities(self, y: Any) -> Any:
        return None if isinstance(self.loss, losses.KLDivergence) else y  # that takes logits

    def fitted(self, network: Network, y: Any, classes: Any) -> Self:
        output = super().fitted(network, y, classes).output
        prediction = _prediction(network, output)
        row = self.loss.target_shape((len(y), *network.row_shape(prediction)))[1:]
        if len(row) > 1 and math.prod(y.shape[1:]) < math.prod(row[:-1]):
            raise ValueError(
                f"y has the shape {y.shape}, but {output!r} needs one of shape {(len(y), *row)}, "
                "as it predicts at each position. Give y a target for each, or pool the positions "
                "with Head(model, pooling='mean')."
            )
        return replace(self, output=output, dtype=prediction.dtype.str, row=row, given=y.shape[1:])

    def encode(self, y: Any, rows: Rows) -> Arrays:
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

    def baseline(self, bundle: Bundle, sample: Rows) -> tuple[float, float] | None:
        if not isinstance(self.loss, losses.SquaredError) or target_key() not in sample.fields:
            return None
        variance = sample.take(slice(None))[target_key()].var(0, dtype=float).mean()
        return 1 if Y_STD in bundle.arrays else variance, 0.5

    def score(self, model: Predictor, batches: Batches[Any]) -> float:
        """Compute R², averaged over the outputs."""
        whole = joined([self._beside_truth(model, *batch) for batch in batches])
        return float(r2_score(whole["y"], whole["prediction"], sample_weight=whole["weight"]))

    def _beside_truth(self, model: Predictor, X: Any, y: Any, sample_weight: Any) -> Arrays:
        both = self.read_target(X, y), model.outputs(X)["prediction"]
        truth, found = (np.reshape(array, (len(array), -1)) for array in both)
        check_length(truth, len(found), "y")
        weights = np.ones(len(found), found.dtype) if sample_weight is None else sample_weight
        return {"y": truth, "prediction": found, "weight": np.asarray(weights)}

    def described_in(self, bundle: Bundle) -> Bundle:
        bundle, columns = super().described_in(bundle), range(math.prod(self.row[-1:]))
        if not is_served(bundle, self.output):
            return bundle
        return describe_scores(bundle, REGRESSION, columns, per_item=len(self.row) > 1)

    def converted(self, predictions: Mapping[str, Value]) -> dict[str, Value]:
        return {"variable": predictions["prediction"]}

    def predictions(self, network: Network) -> dict[str, Value]:
        return {"prediction": _prediction(network, self.output)}

    def terms(self, network: Network, data: Mapping[str, Value]) -> dict[str, Term]:
        prediction, target = _prediction(network, self.output), data[target_key()]
        shape = self.loss.target_shape(prediction.shape)
        target = network.fitting(target, prediction, shape, self.output)
        compared = prediction, target
        if type(self.loss) in _OF_ANY_UNIT and (unit := _unit(network, self.output)) is not None:
            compared = prediction / unit, target / unit
        return {self.output: Term(prediction, self.loss.loss(*compared))}


def _unit(network: Network, output: str) -> np.ndarray | None:
    """Return what an output of ``MLP(standardize=True)`` was scaled by, to have the size of y."""
    stored, value = network.graph.stored, network.tensor(output)
    if (shift := value.made_by("Add")) and shift.inputs[1] is stored.get(Y_MEAN):
        value = shift.input
    is_scaled = (scaling := value.made_by("Mul")) and scaling.inputs[1] is stored.get(Y_STD)
    return network.bundle.arrays[Y_STD] if is_scaled else None


def _prediction(network: Network, output: str) -> Value:
    value = network.by_row(network.tensor(output), output)
    return reshape(value, -1, 1) if value.rank == 1 else value


def read_numbers(y: Any) -> Any:
    array = as_numbers(y, "y")
    if sparse.issparse(array):
        return array.toarray()
    return np.asarray(array) if array.ndim == 1 or array.nbytes < LARGE else array
