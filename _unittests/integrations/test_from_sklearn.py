"""`from_sklearn` starts where its source is, on the tables that the source takes, or says so."""

import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx.helper import tensor_dtype_to_np_dtype
from sklearn import preprocessing as pre
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

from onnxcustom import from_sklearn
from onnxcustom.exceptions import UnsupportedModelError

from support import normal, run

pytestmark = pytest.mark.filterwarnings("error:The converted model")
STILL = {"learning_rate": 0.0, "max_iter": 1, "tol": None}
X = normal(40, 3, dtype=float).round(1)
Y = (X @ [1, -1, 0.5] > 0).astype(int)


def before_a_classifier(*steps):
    return make_pipeline(*steps, LogisticRegression())


def assert_starts_equal(source, sample, data, y=Y):
    """On all the data, of which the conversion has seen only the sample."""
    learner = from_sklearn(source, sample, **STILL).fit(data, y)
    assert_array_equal(learner.predict(data), source.predict(data))
    if hasattr(source, "predict_proba"):
        assert_allclose(learner.predict_proba(data), source.predict_proba(data), atol=1e-5)
    return learner


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "source",
    [
        before_a_classifier(pre.Normalizer("max")),
        before_a_classifier(pre.MaxAbsScaler(clip=True)),
        before_a_classifier(pre.KBinsDiscretizer(4)),
        before_a_classifier(pre.KBinsDiscretizer([2, 3, 5], encode="ordinal")),
        before_a_classifier(pre.OneHotEncoder(handle_unknown="ignore")),
        LinearDiscriminantAnalysis(),
        make_pipeline(pre.StandardScaler(), LinearSVC()),
        OneVsRestClassifier(LinearSVC()),
    ],
    ids=lambda source: "".join(str(source).split())[-70:],
)
def test_faults_of_skl2onnx_are_corrected(source, dtype):
    x = X.astype(dtype)
    source = clone(source).fit(x[:15], Y[:15])
    learner = assert_starts_equal(source, x[:1], x)
    assert len(learner.weights_) == 2
    exported = learner.to_onnx()
    fed = x.astype(tensor_dtype_to_np_dtype(exported.graph.input[0].type.tensor_type.elem_type))
    label, scores = run(exported, {"X": fed}).values()
    assert_array_equal(label, source.predict(x))
    if hasattr(source, "predict_proba"):
        assert_allclose(pd.DataFrame(scores), source.predict_proba(x), atol=1e-5)


def test_float64_is_kept_where_float32_would_lose_the_data():
    times = X + 1.7e9
    assert_starts_equal(before_a_classifier(pre.StandardScaler()).fit(times, Y), times[:5], times)


@pytest.mark.filterwarnings("ignore:Skipping features")
def test_an_imputer_with_indicators_and_a_column_that_had_no_value():
    x = np.column_stack([np.where(X > 1, np.nan, X), np.full(40, np.nan)])
    source = before_a_classifier(SimpleImputer(add_indicator=True)).fit(x, Y)
    assert len(assert_starts_equal(source, x[:1], x).weights_) == 2


TEXTS = ["Été à Köln", "free free free money", "a team_lunch, I think", "", "ÜBER 42 money"] * 8


@pytest.mark.parametrize(
    "words",
    [
        TfidfVectorizer(),
        TfidfVectorizer(sublinear_tf=True, ngram_range=(1, 2)),
        TfidfVectorizer(sublinear_tf=True, norm="l1", use_idf=False, lowercase=False),
        CountVectorizer(token_pattern=r"(?u)[a-z]+", stop_words="english", binary=True),
    ],
)
def test_texts(words):
    source = before_a_classifier(words).fit(TEXTS, Y)
    assert len(assert_starts_equal(source, pd.Series(TEXTS[1:2]), TEXTS).weights_) == 2
    with pytest.raises(ValueError, match="None in row 1"):
        from_sklearn(source, TEXTS).fit(["money", None], [0, 1])


def test_a_known_difference_is_told_though_the_sample_hides_it():
    words = TfidfVectorizer(stop_words="english", ngram_range=(1, 2))
    with pytest.warns(UserWarning, match="differ.*stop words"):
        from_sklearn(before_a_classifier(words).fit(TEXTS, Y), ["money"])


@pytest.mark.parametrize(
    ("last", "what"),
    [(LogisticRegression(), "probabilities"), (Ridge(), "predictions"), (LinearSVC(), "labels")],
)
def test_a_difference_is_told(last, what):
    source = make_pipeline(scaler := pre.StandardScaler(), last).fit(X, Y)
    scaler.transform = lambda x: -x
    with pytest.warns(UserWarning, match=f"their {what} differ.* of the 40 row"):
        from_sklearn(source, X)


def test_a_sample_that_the_source_refuses():
    with pytest.warns(UserWarning, match="cannot be compared on X_sample.*NaN"):
        from_sklearn(Ridge().fit(X, Y), np.full((1, 3), np.nan))
    with pytest.raises(ValueError, match="X_sample must hold rows"):
        from_sklearn(Ridge().fit(X, Y), X[:0])


def test_a_refusal_fits_on_a_screen():
    wide = pd.DataFrame(normal(40, 300)).add_prefix("a rather long name ")
    logs = make_column_transformer((pre.FunctionTransformer(np.tanh), list(wide)))
    with pytest.raises(UnsupportedModelError, match="ColumnTransformer, Ridge") as raised:
        from_sklearn(make_pipeline(logs, Ridge()).fit(wide, Y), wide)
    assert len(str(raised.value)) < 800


TABLE = pd.DataFrame({
    "a b": X[:, 0],
    "a_b": X[:, 1].astype("f"),
    "label": np.arange(40) % 7,
    "town": ["Köln", "None", "Oslo", "Köln", None, "Lyon", "Oslo", "Köln"] * 5,
    "grade": [1.5, 2, np.nan, 1] * 10,
    "new": X[:, 2] > 0,
    "note": [None, "dropped"] * 20,
    "day": pd.date_range("2020-01-01", periods=40),
})  # fmt: skip


def on_columns(*encoders):
    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(), pre.StandardScaler()), ["a_b", "label"]),
        (make_pipeline(*encoders), ["town"]),
        (pre.OneHotEncoder(handle_unknown="ignore"), ["grade", "new"]),
        ("passthrough", ["a b"]),
    )
    return before_a_classifier(columns)


@pytest.fixture(scope="module")
def source():
    return on_columns(pre.OneHotEncoder(handle_unknown="ignore")).fit(TABLE, Y)


def dictionary_encoded(table):
    return pa.table(table.astype({"town": "category"}))


FORMS = {
    "reordered": lambda table: table[table.columns[::-1]],
    "extra column": lambda table: table.assign(id="x"),
    "without the dropped": lambda table: table.drop(columns=["note", "day"]),
    "categories": lambda table: table.astype({"town": "category", "label": "category"}),
    "nullable": pd.DataFrame.convert_dtypes,
    "polars": pl.from_pandas,
    "pyarrow": pa.table,
    "dictionary": dictionary_encoded,
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_tables_that_the_source_takes(source, form):
    holed = TABLE.assign(label=TABLE.label.where(Y == 1), grade=TABLE.grade + 0.5)
    sample = TABLE if isinstance(form(TABLE), pa.Table) else form(TABLE)  # for the source's sake
    learner = from_sklearn(source, sample[:2], **STILL).fit(form(TABLE), Y)
    assert_allclose(learner.predict_proba(TABLE), source.predict_proba(TABLE), atol=1e-5)
    learner.fit(TABLE, Y)
    for table in TABLE, holed:
        assert_allclose(learner.predict_proba(form(table)), source.predict_proba(table), atol=1e-5)


@pytest.mark.filterwarnings("ignore:Found unknown categories")
@pytest.mark.parametrize(
    "trained_on", [TABLE, TABLE.fillna({"town": "Bern"}), pl.from_pandas(TABLE)]
)
@pytest.mark.parametrize(
    "encoders",
    [
        [pre.OneHotEncoder(handle_unknown="ignore", drop="first")],
        [pre.OneHotEncoder(handle_unknown="infrequent_if_exist", min_frequency=6)],
        [
            pre.OrdinalEncoder(
                handle_unknown="use_encoded_value", unknown_value=-2, encoded_missing_value=-3
            )
        ],
        [SimpleImputer(strategy="most_frequent"), pre.OneHotEncoder(handle_unknown="ignore")],
    ],
    ids=["dropped", "infrequent", "ordinal", "imputed"],
)
def test_missing_and_unknown_categories(encoders, trained_on):
    source = clone(on_columns(*encoders)).fit(trained_on, Y)
    odd = TABLE.replace({"town": {"Lyon": "Atlantis"}})
    odd = pl.from_pandas(odd) if isinstance(trained_on, pl.DataFrame) else odd
    if isinstance(odd, pl.DataFrame) and isinstance(encoders[0], SimpleImputer):
        with pytest.warns(UserWarning, match="let None pass"):
            from_sklearn(source, trained_on[:1])
    else:
        assert_starts_equal(source, trained_on[:1], odd)


def test_an_unknown_category_that_the_source_refuses():
    learner = assert_starts_equal(on_columns(pre.OneHotEncoder()).fit(TABLE, Y), TABLE, TABLE)
    with pytest.raises(ValueError, match="cannot run on this data"):
        learner.predict(TABLE.assign(town="Atlantis"))


def test_a_missing_column_is_called_by_its_own_name(source):
    with pytest.raises(ValueError, match=r"no column .*\['a b'\]"):
        from_sklearn(source, TABLE).fit(TABLE.drop(columns="a b"), Y)


def test_one_column_of_texts_inside_a_search():
    table = TABLE.assign(text=TEXTS)
    columns = make_column_transformer((TfidfVectorizer(), "text"))
    search = GridSearchCV(before_a_classifier(columns), {}, cv=2).fit(table, Y)
    assert_starts_equal(search, table[:1], table)


def test_an_array_of_words_and_numbers():
    mixed = TABLE[["town", "a b"]].to_numpy()
    columns = make_column_transformer((pre.OneHotEncoder(), [0]), remainder=pre.StandardScaler())
    assert_starts_equal(before_a_classifier(columns).fit(mixed, Y), mixed[:1], mixed)


def test_what_only_the_conversion_needs_is_not_imported_with_the_package():
    code = "import sys, onnxcustom; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"skl2onnx", "sklearn.impute", "sklearn.feature_extraction"}.isdisjoint(modules)
