"""scikit-learn's estimator checks on the distilled estimators.

Each check brings its own data, which no teacher fitted beforehand would suit. So these two give
themselves a teacher that is fitted on y alone, and leaves it to the student to judge X.
"""

from contextlib import contextmanager

import numpy as np
import pytest
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils.estimator_checks import parametrize_with_checks

from onnxcustom import DistilledClassifier, DistilledRegressor, OnnxClassifier, OnnxRegressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def count(X):
    return X.shape[0] if sparse.issparse(X) else len(np.asarray(X))


class Indifferent(BaseEstimator):
    """Finds every class as likely as any other, and every number zero."""

    def fit(self, classes, row):
        self.classes_, self.row_ = classes, row
        return self

    def predict_proba(self, X):
        return np.full((count(X), len(self.classes_)), 1 / len(self.classes_))

    def predict(self, X):
        return np.zeros((count(X), *self.row_))


@contextmanager
def own_teacher(estimator, y, classes=None):
    try:
        y = np.asarray([0, 1] if y is None else y)
        known = np.unique(y if classes is None else classes)
    except TypeError:  # labels that have no order, which the student is to refuse
        known = np.arange(2)
    estimator.teachers = Indifferent().fit(known if len(known) else np.arange(2), y.shape[1:])
    try:
        yield
    finally:
        estimator.teachers = None


class Classifier(DistilledClassifier):
    def fit(self, X, y=None, sample_weight=None):
        with own_teacher(self, y):
            return super().fit(X, y, sample_weight)

    def partial_fit(self, X, y=None, classes=None, sample_weight=None):
        with own_teacher(self, y, classes):
            return super().partial_fit(X, y, classes, sample_weight)


class Regressor(DistilledRegressor):
    def fit(self, X, y=None, sample_weight=None):
        with own_teacher(self, y):
            return super().fit(X, y, sample_weight)

    def partial_fit(self, X, y=None, sample_weight=None):
        with own_teacher(self, y):
            return super().partial_fit(X, y, sample_weight)


SETTINGS = {"learning_rate": 0.01, "max_iter": 60, "random_state": 0}


@parametrize_with_checks(
    [
        Classifier(OnnxClassifier(**SETTINGS), None, alpha=0.1),
        Regressor(OnnxRegressor(**SETTINGS), None, alpha=0.1),
    ]
)
def test_check(estimator, check):
    check(estimator)
