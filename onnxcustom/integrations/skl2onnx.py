"""From a fitted scikit-learn estimator to a learner that starts where it left off."""

from __future__ import annotations

import json
from typing import Any

import numpy as np
import onnx
from scipy import sparse
from sklearn.base import is_classifier, is_regressor
from sklearn.compose import ColumnTransformer
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from onnxcustom.data.columns import COLUMNS
from onnxcustom.estimators import OnnxClassifier, OnnxRegressor
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.runtime import Device, Session

__all__ = ["from_sklearn"]


def from_sklearn(fitted_estimator: Any, X_sample: Any, **params: Any) -> Any:
    """Convert a fitted scikit-learn estimator, to train it further.

    Parameters
    ----------
    fitted_estimator : classifier, regressor, or Pipeline that ends in one
        It is not changed.
    X_sample : array or DataFrame
        A few rows of the data, which give the types of the inputs.
    **params
        Parameters of the learner. The default ``loss`` is "hinge" for a classifier that was
        trained with a hinge loss, and "poisson" for a ``PoissonRegressor``.

    Returns
    -------
    OnnxClassifier or OnnxRegressor
        Unfitted. Its ``fit`` starts from the estimator's weights.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.linear_model import LogisticRegression
    >>> from onnxcustom import from_sklearn
    >>> X, y = load_iris(return_X_y=True)
    >>> learner = from_sklearn(LogisticRegression(max_iter=500).fit(X, y), X[:5])
    >>> learner.partial_fit(X, y).score(X, y) > 0.95
    True
    """
    check_is_fitted(fitted_estimator)
    if not (is_classifier(fitted_estimator) or is_regressor(fitted_estimator)):
        raise ValueError(f"{type(fitted_estimator).__name__} is no classifier or regressor.")
    steps = _steps(fitted_estimator)
    sample = X_sample[:1]
    try:
        model = _convert(fitted_estimator, sample, steps[0], None)
    except UnsupportedModelError:  # some operators only exist in float32
        model = _convert(fitted_estimator, sample, steps[0], np.float32)
    learner = OnnxClassifier if is_classifier(fitted_estimator) else OnnxRegressor
    return learner(model, **{"loss": _loss_of(steps[-1]), **params})


def _steps(estimator: Any) -> list[Any]:
    if not isinstance(estimator, Pipeline):
        return [estimator]
    return [step for _, inner in estimator.steps for step in _steps(inner)]


def _convert(estimator: Any, sample: Any, first_step: Any, dtype: Any) -> onnx.ModelProto:
    import skl2onnx  # slow to import

    columns = getattr(estimator, "feature_names_in_", None)
    if hasattr(sample, "columns") and isinstance(first_step, ColumnTransformer):
        floats = sample.select_dtypes("floating").columns
        typed, columns = sample.astype(dict.fromkeys(floats if dtype else (), dtype)), None
    else:
        typed = sample.toarray() if sparse.issparse(sample) else np.asarray(sample)
        if typed.dtype != np.float64 or dtype:
            typed = typed.astype(np.float32)
    try:
        model: onnx.ModelProto = skl2onnx.to_onnx(estimator, typed)
    except (RuntimeError, KeyError, TypeError) as error:
        raise UnsupportedModelError(f"skl2onnx cannot convert {estimator!r}: {error!r}") from error
    if columns is not None:
        model.metadata_props.add(key=COLUMNS, value=json.dumps(columns.tolist()))
    Session(model.SerializeToString(), Device())  # raises if the runtime cannot load it
    return model


def _loss_of(estimator: Any) -> str:
    if type(estimator).__name__ == "PoissonRegressor":
        return "poisson"
    return "hinge" if getattr(estimator, "loss", None) in ("hinge", "squared_hinge") else "auto"
