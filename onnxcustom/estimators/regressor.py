"""The regressor."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np
from sklearn.base import RegressorMixin

from onnxcustom.estimators.base import OnnxEstimator
from onnxcustom.tasks.base import Task
from onnxcustom.tasks.regression import Regression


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

    task: ClassVar[type[Task]] = Regression

    def predict(self, X: Any) -> np.ndarray:
        """Predict the model's output, in the shape that y had."""
        return np.asarray(self._task.decode(self.outputs(X)["prediction"]))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Compute R², averaged over the outputs."""
        return OnnxEstimator.score(self, X, y, sample_weight)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
