"""Data frames of pandas, polars and pyarrow give what the same numbers in an array do."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from onnxcustom import MLP, OnnxClassifier, OnnxRegressor

from support import normal, parse

COLUMNS = {"size": [0.5, 1.5, 2.5, 0.25], "count": [1, 2, 1, 3], "new": [True, False, True, True]}
MATRIX, Y = np.array([*COLUMNS.values()], float).T, [0, 1, 0, 1]
LIBRARIES = [pd.DataFrame, pl.DataFrame, pa.table]
FORMS = [
    *LIBRARIES,
    pa.record_batch,
    lambda columns: pd.DataFrame(columns).astype("category"),
    lambda columns: pd.DataFrame(columns).convert_dtypes(),
    lambda columns: pd.DataFrame(columns).convert_dtypes(dtype_backend="pyarrow"),
    lambda columns: pd.DataFrame(columns, dtype=object),
    lambda columns: pa.table({k: pa.array(v).dictionary_encode() for k, v in columns.items()}),
]


def learner(**params):
    return OnnxClassifier(MLP((3,)), max_iter=2, tol=None, random_state=0, **params)


@pytest.fixture(scope="module")
def expected():
    return learner().fit(MATRIX, Y).predict_proba(MATRIX)


@pytest.mark.parametrize("form", FORMS)
def test_a_frame_is_its_numbers(form, expected, tmp_path):
    frame = form(COLUMNS)
    assert_array_equal(learner(checkpoint=tmp_path).fit(frame, Y).predict_proba(frame), expected)


@pytest.mark.parametrize("fill", [0.0, 1.0])
def test_sparse_columns_keep_their_fill_value(fill):
    frame = pd.DataFrame(MATRIX).astype(pd.SparseDtype(float, fill))
    raw = learner(learning_rate=0.01).set_params(model__standardize=False)
    assert_array_equal(*(raw.fit(x, Y).predict_proba(x) for x in (frame, MATRIX)))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("column", COLUMNS)
def test_a_missing_value_is_named_and_never_filled_in(form, column):
    frame = form(COLUMNS | {column: [*COLUMNS[column][:3], None]})
    with pytest.raises(ValueError, match=f"column '{column}'.* contains NaN"):
        learner().fit(frame, Y)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["red", "blue", "red", "red"], "has 'red' in row 0.*OneHotEncoder"),
        (["1.5", "2", "2,5", "3"], "has '2,5' in row 2"),
        (np.arange(4).astype("M8[ms]"), "dates"),
        ([[1.0, 2.0]] * 4, "np.stack"),
        ([0.0, 1.0, np.inf, 0.0], "infinity"),
    ],
)
def test_a_column_that_is_no_number_is_named(library, values, message):
    with pytest.raises(ValueError, match=f"column 'odd'.*{message}"):
        learner().fit(library(COLUMNS | {"odd": values}), Y)


@pytest.mark.parametrize("library", LIBRARIES)
def test_inputs_take_the_columns_of_their_names(library):
    text = "g (float[N,1] count, float[N,1] size) => (float[N,1] y) {{ {} }}"
    body = "x = Concat<axis=1>(count, size) y = MatMul(x, w)"
    fitted = OnnxRegressor(parse(text.format(body), w=normal(2, 1)), max_iter=1, tol=None)
    frame = library(COLUMNS)
    found = fitted.fit(frame, Y).predict(frame)
    np.testing.assert_allclose(found, MATRIX[:, [1, 0]] @ fitted.weights_["w"].ravel(), atol=1e-6)
