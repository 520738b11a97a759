"""All of scikit-learn's own estimator checks, with no expected failure."""

import pytest
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    parametrize_with_checks,
)

from onnxcustom import OnnxClassifier, OnnxRegressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@parametrize_with_checks([OnnxClassifier(), OnnxRegressor()])
def test_check(estimator, check):
    check(estimator)


@pytest.mark.parametrize("cls", [OnnxClassifier, OnnxRegressor])
def test_column_names(cls):
    check_dataframe_column_names_consistency(cls.__name__, cls(max_iter=2))
