"""scikit-learn's estimator checks on the distilled estimators.

Each check brings its own data, which no teacher fitted beforehand would suit. So these two give
themselves a teacher that is fitted on y alone, and leaves it to the student to judge X.
"""

import numpy as np
import pytest
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils.estimator_checks import parametrize_with_checks

from onnxcustom import DistilledClassifier, DistilledRegressor, OnnxClassifier, OnnxRegressor
from onnxcustom.tasks.teachers import read_teachers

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


class WithOwnTeacher:
    def _prepare(self, X, y, *args, classes=None, **kwargs):
        known = np.asarray([0, 1] if y is None else self._plain()._read_target(y))
        self._own = Indifferent().fit(
            np.unique(known if classes is None else classes), known.shape[1:]
        )
        return super()._prepare(X, y, *args, classes=classes, **kwargs)

    def _teachers(self):
        return read_teachers(self._own)


class Classifier(WithOwnTeacher, DistilledClassifier):
    pass


class Regressor(WithOwnTeacher, DistilledRegressor):
    pass


SETTINGS = {"learning_rate": 0.01, "max_iter": 60, "random_state": 0}


@parametrize_with_checks(
    [
        Classifier(OnnxClassifier(**SETTINGS), None, alpha=0.1),
        Regressor(OnnxRegressor(**SETTINGS), None, alpha=0.1),
    ]
)
def test_check(estimator, check):
    check(estimator)
