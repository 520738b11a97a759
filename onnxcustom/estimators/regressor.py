"""The regressor."""

from __future__ import annotations

import math
from collections.abc import Mapping
from copy import copy
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score

from onnxcustom.data.arrays import check_length, require_target
from onnxcustom.data.batches import Stream
from onnxcustom.data.rows import Arrays, joined
from onnxcustom.estimators.base import OnnxEstimator, arguments
from onnxcustom.graph import Value
from onnxcustom.models.recipe import LastLayer
from onnxcustom.step.network import Network
from onnxcustom.step.reducer import Reducer
from onnxcustom.tasks.regression import Regression, read_numbers
from onnxcustom.training import BaseLearningLoss, KLDivergence, Poisson
from onnxcustom.training.names import choose_loss


class OnnxRegressor(RegressorMixin, OnnxEstimator):
    """Train an ONNX model to predict numbers, one or several for each row.

    The parameters are those of `OnnxClassifier`, without ``class_weight``, and so are the
    attributes, without ``classes_``. ``loss="auto"`` is the squared error, and a row's loss is the
    mean over its outputs. y has the shape of the model's output, but for axes of size 1.

    Examples
    --------
    >>> from sklearn.datasets import make_regression
    >>> from onnxcustom import MLP, OnnxRegressor
    >>> X, y = make_regression(n_features=3, random_state=0)
    >>> linear = OnnxRegressor(MLP(()), optimizer="sgd", learning_rate=0.1, random_state=0)
    >>> round(linear.fit(X, y).score(X, y), 3)
    1.0
    """

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Train for one more epoch, on these rows. The optimizer and the schedule carry on.

        Parameters
        ----------
        X, y, sample_weight
            As in `fit`.

        Returns
        -------
        self
        """
        return self._partial_fit(arguments(X, y, sample_weight))

    def predict(self, X: Any) -> np.ndarray:
        """The model's output, in the shape that y had."""
        prediction = self._predict(X)["prediction"]
        return np.asarray(self._task.decode(prediction))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """R², averaged over the outputs."""
        with self._scored(X, y, sample_weight) as batches:
            whole = joined([self._beside_truth(*batch) for batch in batches])
        return float(r2_score(whole["y"], whole["prediction"], sample_weight=whole["weight"]))

    def _beside_truth(self, X: Any, y: Any, sample_weight: Any) -> Arrays:
        truth, found = (
            np.reshape(a, (len(a), -1)) for a in (self._read_target(y), self.predict(X))
        )
        check_length(truth, len(found), "y")
        weights = np.ones(len(found), found.dtype) if sample_weight is None else sample_weight
        return {"y": truth, "prediction": found, "weight": np.asarray(weights)}

    def _read_target(self, y: Any) -> np.ndarray:
        require_target(self, y)
        return read_numbers(y)

    def _loss(self) -> BaseLearningLoss:
        given = self._options.loss
        loss = choose_loss("loss", "squared_error" if given == "auto" else given)
        if loss.takes_labels:
            raise ValueError(f"{loss!r} is a loss for classes. Use it with OnnxClassifier.")
        return copy(loss)

    def _last_layer(self, y: np.ndarray, classes: None, rank: int) -> LastLayer:
        link = "exp" if isinstance(self._loss(), Poisson) else "identity"
        return LastLayer(math.prod(y.shape[rank - 1 :]), link)

    def _quantities(self, X: Any, y: Any) -> tuple[Any, Any]:
        return X, None if isinstance(self._loss(), KLDivergence) else y  # that takes logits

    def _new_task(self, network: Network, y: np.ndarray, classes: None) -> Regression:
        output = network.only_output(network.outputs(self._options.output))
        return Regression.of(network, output, self._loss(), y)

    def _classes_in(self, stream: Stream[Any] | None, y: Any, reducer: Reducer) -> None:
        return None

    def _converted(self, predictions: Mapping[str, Value]) -> dict[str, Value]:
        return {"variable": predictions["prediction"]}

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
