"""The ``scoring`` parameter: a scikit-learn scorer, on the validation data as the user gave it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import is_classifier, is_regressor
from sklearn.metrics import get_scorer, get_scorer_names
from sklearn.utils import _safe_indexing  # public, despite its name

from onnxcustom.data.frames import is_by_name
from onnxcustom.data.rows import Rows
from onnxcustom.data.tag_sets import read_tag_sets
from onnxcustom.fitting.run import Run
from onnxcustom.fitting.sessions import SessionCache
from onnxcustom.messages import hint


def scorer_of(estimator: Any, scoring: Any) -> Callable[..., Any]:
    """Return the scorer that the parameter holds or names, checked."""
    if isinstance(scoring, str):
        if not (is_classifier(estimator) or is_regressor(estimator)):
            kind = type(estimator).__name__
            raise ValueError(
                f"scoring={scoring!r} is for a classifier or a regressor. Pass a function of "
                f"(estimator, X, y), such as {kind}.score."
            )
        if scoring not in (names := get_scorer_names()):
            raise ValueError(f"scoring={scoring!r} is not known. {hint(scoring, names)}")
    elif not callable(scoring):
        raise ValueError(
            f"scoring must be one scorer, its name, or a function of (estimator, X, y), not "
            f"{scoring!r}."
        )
    elif getattr(scoring, "__module__", "").startswith("sklearn.metrics.") and hasattr(
        scoring, "__name__"
    ):
        raise ValueError(
            f"scoring is a metric, not a scorer. Pass make_scorer({scoring.__name__})."
        )
    scorer: Callable[..., Any] = get_scorer(scoring)
    return scorer


def score_of_run(
    estimator: Any, scoring: Any, data: Mapping[str, Any], held: Rows
) -> Callable[[Run], float]:
    """Make the function that scores a run: on ``X_val``, or else on the `held` rows of X."""
    scorer, sessions = scorer_of(estimator, scoring), SessionCache()
    X, y, weights = data["X_val"], data["y_val"], None
    if X is None:
        numbers = np.unique(held.origins())
        X, y, weights = (_some_rows(data[k], numbers) for k in ("X", "y", "sample_weight"))
    if y is None and isinstance(scoring, str):
        raise ValueError(f"scoring={scoring!r} needs a y for the validation data.")
    extra = {} if weights is None else {"sample_weight": weights}
    task = estimator._trainer.run.task.plain
    # scikit-learn's scorers take a matrix of zeros and ones, and no lists of tags.
    wants_matrix = getattr(task, "has_tag_sets", False) and hasattr(scorer, "set_score_request")
    if wants_matrix and (tags := read_tag_sets(X, y, is_expected=True)):
        y = tags.indicators(estimator.classes_).toarray()

    def score(run: Run) -> float:
        twin = object.__new__(type(estimator))
        twin.__dict__.update(vars(estimator))
        twin._trainer = replace(estimator._trainer, run=run, sessions=sessions)

        def predict(X: Any) -> Any:
            return task.labels_of(twin.outputs(X, "decisions")["decisions"])

        if wants_matrix:
            twin.predict = predict
        if not isinstance(found := scorer(twin, X, y, **extra), Real):
            raise ValueError(f"scoring must give one number, not {found!r}.")
        return float(found)

    return score


def _some_rows(data: Any, numbers: np.ndarray) -> Any:
    """Take these rows of an argument of ``fit``, in the form that it has."""
    if data is None or isinstance(data, Real):
        return None  # one weight for all the rows is as good as none
    if is_by_name(data):
        return {name: _some_rows(part, numbers) for name, part in data.items()}
    return _safe_indexing(data.tocsr() if sparse.issparse(data) else data, numbers)
