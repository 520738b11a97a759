"""Converting an estimator with skl2onnx, and checking the result against it."""

from __future__ import annotations

import json
import warnings
from itertools import product
from typing import Any

import numpy as np
import onnx
from scipy import sparse
from sklearn.base import is_classifier, is_regressor
from sklearn.utils.validation import check_is_fitted

from onnxcustom.data.columns import COLUMNS, INPUT_COLUMNS
from onnxcustom.data.frames import column_names
from onnxcustom.estimators import OnnxClassifier, OnnxRegressor
from onnxcustom.estimators.conversion.splicing import tensor_type
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.integrations.skl2onnx._comparison import difference
from onnxcustom.integrations.skl2onnx._corrections import corrections
from onnxcustom.integrations.skl2onnx._parts import steps_of
from onnxcustom.integrations.skl2onnx._signature import Input, signatures, takes_columns
from onnxcustom.messages import brief
from onnxcustom.runtime import Device, Session

_REFUSALS = (
    AssertionError, AttributeError, LookupError, NameError, RuntimeError, TypeError, ValueError,
)  # fmt: skip
"""What skl2onnx raises for an estimator that it cannot convert."""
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
    check_is_fitted(fitted_estimator)
    if not (is_classifier(fitted_estimator) or is_regressor(fitted_estimator)):
        raise ValueError(f"{type(fitted_estimator).__name__} is no classifier or regressor.")
    model, found = _closest(fitted_estimator, _first_rows(X_sample))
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


def _closest(estimator: Any, sample: Any) -> tuple[onnx.ModelProto, str | None]:
    """The first conversion that is faithful; or else the first that runs, and how it differs."""
    flawed, errors = [], []
    # A classifier's default output, a ZipMap, only takes float32.
    zipmaps = (True, False) if is_classifier(estimator) else (True,)
    for zipmap, inputs in product(zipmaps, signatures(estimator, sample)):
        try:
            model = _convert(estimator, inputs, sample, zipmap)
            session = Session(model.SerializeToString(), Device())
        except UnsupportedModelError as error:
            errors += [error] * zipmap
            continue
        if (found := difference(estimator, model, session, sample)) is None:
            return model, None
        flawed.append((model, found))
    if not flawed:
        raise errors[-1]
    return flawed[0]


def _convert(estimator: Any, inputs: list[Input], sample: Any, zipmap: bool) -> onnx.ModelProto:
    try:
        import skl2onnx  # slow to import
    except ImportError as error:
        raise ImportError(
            f"from_sklearn needs skl2onnx, which cannot be imported ({brief(str(error), 200)}). "
            "Install a version of it that supports this scikit-learn, or scikit-learn 1.9."
        ) from error

    name = f"ONNX({type(estimator).__name__})"
    try:
        types = [(str(x.name), tensor_type(x.dtype, [None, *x.row])) for x in inputs]
        model: onnx.ModelProto = skl2onnx.convert_sklearn(
            estimator, name, types, **corrections(estimator, zipmap=zipmap)
        )
    except _REFUSALS as error:
        steps = ", ".join(type(step).__name__ for step in steps_of(estimator))
        raise UnsupportedModelError(
            f"skl2onnx cannot convert {brief(steps, 200)}: {type(error).__name__}: "
            f"{brief(str(error), 400)}"
        ) from error
    names = getattr(estimator, "feature_names_in_", None)
    if takes_columns(estimator, sample):
        is_named = column_names(sample) is not None
        by_input = {x.name: own.name for x, own in zip(model.graph.input, inputs) if is_named}
        model.metadata_props.add(key=INPUT_COLUMNS, value=json.dumps(by_input))
    elif names is not None:
        model.metadata_props.add(key=COLUMNS, value=json.dumps(names.tolist()))
    return model


def _loss_of(estimator: Any) -> str:
    if type(estimator).__name__ == "PoissonRegressor":
        return "poisson"
    return "hinge" if getattr(estimator, "loss", None) in ("hinge", "squared_hinge") else "auto"
