"""The regressor."""

from __future__ import annotations

import math
from collections.abc import Mapping
from copy import copy
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score

from onnxcustom.data.arrays import require_target
from onnxcustom.estimators.base import OnnxEstimator
from onnxcustom.graph import Value
from onnxcustom.models.recipe import LastLayer
from onnxcustom.step.network import Network
from onnxcustom.tasks.regression import Regression, read_numbers
from onnxcustom.training import BaseLearningLoss, Poisson
from onnxcustom.training.base import choose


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
        return self._partial_fit(X, y, sample_weight)

    def predict(self, X: Any) -> np.ndarray:
        """The model's output, in the shape that y had."""
        prediction = self._predict(X)["prediction"]
        return np.asarray(self._task.decode(prediction))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R², averaged over the outputs."""
        truth, found = (np.reshape(a, (len(a), -1)) for a in (read_numbers(y), self.predict(X)))
        return float(r2_score(truth, found, sample_weight=sample_weight))

    def _read_target(self, y: Any) -> np.ndarray:
        require_target(self, y)
        return read_numbers(y)

    def _loss(self) -> BaseLearningLoss:
        loss = choose(
            "loss", "squared_error" if self.loss == "auto" else self.loss, BaseLearningLoss
        )
        if loss.takes_labels:
            raise ValueError(f"{loss!r} is a loss for classes. Use it with OnnxClassifier.")
        return copy(loss)

    def _last_layer(self, y: np.ndarray, classes: None, rank: int) -> LastLayer:
        link = "exp" if isinstance(self._loss(), Poisson) else "identity"
        return LastLayer(math.prod(y.shape[rank - 1 :]), link)

    def _new_task(self, network: Network, y: np.ndarray, classes: None) -> Regression:
        output = network.only_output(network.outputs(self.output))
        return Regression.of(network, output, self._loss(), y)

    def _converted(self, predictions: Mapping[str, Value]) -> dict[str, Value]:
        return {"variable": predictions["prediction"]}

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
