"""A learner from a fitted estimator and a sample of its data."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import is_classifier, is_regressor
from sklearn.utils.validation import check_is_fitted

from onnxcustom.estimators import OnnxClassifier, OnnxRegressor
from onnxcustom.integrations.skl2onnx._parts import steps_of
from onnxcustom.messages import brief

_ROWS, _ELEMENTS = 1000, 1 << 24
"""The most of the sample that is compared. A sparse one is made dense for that."""


def from_sklearn(fitted_estimator: Any, X_sample: Any, **params: Any) -> Any:
    """Convert a fitted scikit-learn estimator, to train it further.

    Known faults of skl2onnx are corrected. The result is then compared with the estimator on the
    sample, and a warning says so if they differ.

    Parameters
    ----------
    fitted_estimator : classifier, regressor, or Pipeline that ends in one
        It is not changed.
    X_sample : array, sparse matrix, data frame or texts
        Rows of the data. They give the types of the inputs, and up to 1,000 are compared.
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
    # It imports much of scikit-learn that training has no use for.
    from onnxcustom.integrations.skl2onnx._conversion import closest

    check_is_fitted(fitted_estimator)
    if not (is_classifier(fitted_estimator) or is_regressor(fitted_estimator)):
        raise ValueError(f"{type(fitted_estimator).__name__} is no classifier or regressor.")
    model, found = closest(fitted_estimator, _first_rows(X_sample))
    if found is not None:
        warnings.warn(
            f"The converted model may differ from the {type(fitted_estimator).__name__}: {found}. "
            "Training starts from the converted one. To keep a transformer exact, leave it in a "
            "Pipeline, and convert only the steps after it.",
            stacklevel=2,
        )
    learner = OnnxClassifier if is_classifier(fitted_estimator) else OnnxRegressor
    return learner(model, **{"loss": _loss_of(steps_of(fitted_estimator)[-1]), **params})


def _first_rows(sample: Any) -> Any:
    if sparse.issparse(sample):
        return sample.tocsr()[: np.clip(_ELEMENTS // sample.shape[1], 1, _ROWS)]
    if not hasattr(sample, "__len__") or isinstance(sample, str) or len(sample) == 0:
        raise ValueError(f"X_sample must hold rows of the data, not {brief(repr(sample), 60)}.")
    return sample.iloc[:_ROWS] if hasattr(sample, "iloc") else sample[:_ROWS]


def _loss_of(estimator: Any) -> str:
    if type(estimator).__name__ == "PoissonRegressor":
        return "poisson"
    return "hinge" if getattr(estimator, "loss", None) in ("hinge", "squared_hinge") else "auto"
