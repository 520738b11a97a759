"""Models that skl2onnx writes with its default options, and the way back into skl2onnx."""

import pickle
import subprocess
import sys

import numpy as np
import onnx
import pandas as pd
import pytest
import skl2onnx
from sklearn import ensemble
from sklearn import linear_model as lm
from sklearn.base import clone, is_classifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestRegressor
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier, MultiOutputRegressor
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, Normalizer, OneHotEncoder, StandardScaler
from sklearn.svm import LinearSVC, LinearSVR

from onnxcustom import MLP, OnnxClassifier, OnnxRegressor, from_sklearn
from onnxcustom.exceptions import UnsupportedModelError

from support import normal, parse, run

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
X = normal(90, 4)
SIGNAL = X @ normal(4, 3)
TARGETS = {
    "binary": np.where(SIGNAL[:, 0] > 0, "yes", "no"),
    "multiclass": SIGNAL.argmax(1) * 10 + 5,
    "multilabel": (SIGNAL > 0).astype(int),
    "one": np.exp(0.3 * SIGNAL[:, 0]),
    "several": SIGNAL,
}
CLASSIFIERS = [
    lm.LogisticRegression(),
    lm.SGDClassifier(random_state=0),
    lm.SGDClassifier("log_loss", alpha=0.1, random_state=0),
    lm.SGDClassifier("modified_huber", alpha=1, random_state=0),
    lm.RidgeClassifier(),
    LinearSVC(),
    MLPClassifier((5,), max_iter=30, random_state=0),
    OneVsRestClassifier(lm.LogisticRegression()),
    make_pipeline(StandardScaler(), PCA(3), lm.LogisticRegression()),
]
REGRESSORS = [
    *(lm.LinearRegression(), lm.SGDRegressor(random_state=0), LinearSVR(random_state=0)),
    *(lm.PoissonRegressor(), lm.GammaRegressor(), lm.TweedieRegressor()),
    MLPRegressor(hidden_layer_sizes=(5,), max_iter=30, random_state=0),
    make_pipeline(MinMaxScaler(), Normalizer(), PCA(3, whiten=True), lm.Ridge()),
]
CASES = [
    *((e, kind) for e in CLASSIFIERS for kind in ("binary", "multiclass")),
    (MLPClassifier((5,), max_iter=30, random_state=0), "multilabel"),
    *((e, "one") for e in REGRESSORS),
    *((e, "several") for e in (lm.Ridge(), REGRESSORS[-2], MultiOutputRegressor(LinearSVR()))),
]


def without_weights(model):
    bare = onnx.ModelProto.FromString(model.SerializeToString())
    for tensor in bare.graph.initializer:
        tensor.ClearField("raw_data"), tensor.ClearField("float_data")
        tensor.ClearField("double_data")
    for node in bare.graph.node:
        for attribute in node.attribute:
            if attribute.name in ("coefficients", "intercepts"):
                attribute.floats[:] = [0] * len(attribute.floats)
    return bare


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("estimator", "kind"), CASES, ids=lambda v: str(v).split("(")[0])
def test_starts_equal_trains_and_exports_the_same_graph(estimator, kind, dtype):
    x, y = X.astype(dtype), TARGETS[kind]
    source = clone(estimator).fit(x, y)
    learner = from_sklearn(source, x[:3], learning_rate=0.0, max_iter=1, tol=None).fit(x, y)
    if is_classifier(source):
        assert (learner.predict(x) == source.predict(x)).all()
    else:
        np.testing.assert_allclose(learner.predict(x), source.predict(x), atol=1e-4)
    if hasattr(source, "predict_proba"):
        np.testing.assert_allclose(learner.predict_proba(x), source.predict_proba(x), atol=1e-4)

    other = y[::-1]
    before = learner.model.SerializeToString()
    learner.set_params(learning_rate=0.02, max_iter=15).fit(x, other)
    assert learner.loss_curve_[-1] < learner.loss_curve_[0]
    assert learner.model.SerializeToString() == before
    exported = learner.to_onnx()
    assert without_weights(exported) == without_weights(learner.model)
    fed = x.astype(
        onnx.helper.tensor_dtype_to_np_dtype(exported.graph.input[0].type.tensor_type.elem_type)
    )
    found = next(iter(run(exported, {"X": fed}).values())).reshape(y.shape)
    if is_classifier(source):
        assert (found == learner.predict(x)).all()
    else:
        np.testing.assert_allclose(found, learner.predict(x), atol=1e-4)


def test_binary_logistic_regression_takes_the_textbook_step():
    y = (SIGNAL[:, 0] > 0).astype(int)
    source = lm.LogisticRegression(C=0.01).fit(X, y)
    learner = from_sklearn(source, X, optimizer="sgd", learning_rate=0.5).partial_fit(X, y)
    error = source.predict_proba(X)[:, 1] - y
    expected = source.coef_ - 0.5 * error @ X / len(X)
    found = learner.weights_["LinearClassifier.coefficients"]
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_scalers_are_not_weights(dtype):
    pipeline = make_pipeline(StandardScaler(), MinMaxScaler(), PCA(2), lm.Ridge())
    x, y = X.astype(dtype), TARGETS["one"]
    weights = from_sklearn(pipeline.fit(x, y), x).partial_fit(x, y).weights_
    assert sorted(array.size for array in weights.values()) == [1, 2, 8]


def test_saturated_scores_still_train():
    x, y = X * 1000, TARGETS["multiclass"]
    source = lm.SGDClassifier("log_loss", random_state=0).fit(x, y)
    learner = from_sklearn(source, x, learning_rate=100.0, max_iter=20, tol=None).fit(x, y[::-1])
    assert learner.loss_curve_[-1] < learner.loss_curve_[0]


@pytest.fixture
def frame():
    data = pd.DataFrame({"a b": X[:, 0], "c": X[:, 1], "d": X[:, 2]})
    data["town"] = np.array(["x", "y", "z"])[SIGNAL.argmax(1)]
    data["id"] = np.arange(90) % 4
    data.loc[::7, "c"] = np.nan
    return data


@pytest.fixture
def columns():
    return make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), ["a b", "c"]),
        (OneHotEncoder(), ["town", "id"]),
        ("passthrough", ["d"]),
    )


def test_column_transformer_with_strings_and_missing_values(frame, columns):
    y = TARGETS["binary"]
    source = make_pipeline(columns, lm.LogisticRegression(C=0.01)).fit(frame, y)
    learner = from_sklearn(source, frame, learning_rate=0.0).partial_fit(frame, y)
    np.testing.assert_allclose(learner.predict_proba(frame), source.predict_proba(frame), atol=1e-5)
    learner.set_params(learning_rate=0.1, early_stopping=True, random_state=0).fit(frame, y)
    assert learner.score(frame, y) > source.score(frame, y)
    assert (pickle.loads(pickle.dumps(learner)).predict(frame) == learner.predict(frame)).all()
    shuffled = clone(learner).fit(frame[frame.columns[::-1]], y)
    assert shuffled.loss_curve_ == learner.loss_curve_
    with pytest.raises(ValueError, match="NaN in a column that the model does not impute"):
        learner.predict(frame.assign(d=np.nan))
    with pytest.raises(ValueError, match="Unknown Category"):
        learner.predict(frame.assign(town="atlantis"))
    with pytest.raises(ValueError, match=r"no column for .*'town'"):
        clone(learner).fit(frame.rename(columns={"town": "twon"}), y)


def test_columns_of_a_single_input_are_remembered():
    frame, y = pd.DataFrame(X, columns=list("abcd")), TARGETS["one"]
    learner = from_sklearn(lm.Ridge().fit(frame, y), frame)
    with pytest.raises(ValueError, match="takes the columns"):
        learner.fit(frame[list("dcba")], y)


def test_labels_that_the_model_does_not_know():
    learner = from_sklearn(lm.LogisticRegression().fit(X, TARGETS["binary"]), X)
    with pytest.raises(ValueError, match=r"labels \[0, 1\].*\['no', 'yes'\]"):
        learner.fit(X, np.arange(90) % 2)


def test_what_cannot_be_trained_is_refused():
    y = TARGETS["one"]
    forest = make_pipeline(PCA(2), RandomForestRegressor(2, random_state=0)).fit(X, y)
    with pytest.raises(UnsupportedModelError, match=r"no gradient for TreeEnsembleRegressor"):
        from_sklearn(forest, X).fit(X, y)
    with pytest.raises(UnsupportedModelError, match="no weights"):
        from_sklearn(RandomForestRegressor(2).fit(X, y), X).fit(X, y)
    with pytest.raises(UnsupportedModelError, match="skl2onnx cannot convert"):
        from_sklearn(MLPRegressor("poisson", max_iter=5).fit(X, y), X)
    with pytest.raises(ValueError, match="no classifier or regressor"):
        from_sklearn(PCA().fit(X), X)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kind", TARGETS)
def test_a_pipeline_that_ends_in_ours_converts(kind, dtype):
    x, y = X.astype(dtype), TARGETS[kind]
    cls = OnnxRegressor if kind in ("one", "several") else OnnxClassifier
    pipeline = make_pipeline(StandardScaler(), cls(MLP((6,)), max_iter=5)).fit(x, y)
    model = skl2onnx.to_onnx(pipeline, X[:1])
    onnx.checker.check_model(model, full_check=True)
    found = run(model, {"X": X})
    if cls is OnnxRegressor:
        np.testing.assert_allclose(
            found["variable"].reshape(y.shape), pipeline.predict(x), atol=1e-5
        )
    else:
        assert (found["label"] == pipeline.predict(x)).all()
        np.testing.assert_allclose(found["probabilities"], pipeline.predict_proba(x), atol=1e-5)


SMALL = {"model": MLP(()), "learning_rate": 0.1, "max_iter": 5, "tol": None, "random_state": 0}
OURS, NUMBERS = OnnxClassifier(**SMALL), OnnxRegressor(**SMALL)
AROUND = [
    (CalibratedClassifierCV(OURS, cv=2), "binary"),
    (CalibratedClassifierCV(OURS, cv=2), "multiclass"),
    (GridSearchCV(OURS, {"max_iter": [2, 3]}, cv=2), "binary"),
    (GridSearchCV(make_pipeline(StandardScaler(), NUMBERS), {}, cv=2), "one"),
    (ensemble.BaggingClassifier(OURS, 2, max_features=3, random_state=0), "multiclass"),
    (ensemble.BaggingRegressor(NUMBERS, 2, random_state=0), "one"),
    (ensemble.AdaBoostClassifier(OURS, n_estimators=2, random_state=0), "multiclass"),
    (
        ensemble.VotingClassifier(
            [("a", OURS), ("b", CLASSIFIERS[0])], voting="soft", flatten_transform=False
        ),
        "binary",
    ),
    (ensemble.VotingRegressor([("a", NUMBERS), ("b", lm.Ridge())]), "one"),
    (ensemble.StackingClassifier([("a", OURS)], OURS, cv=2), "multiclass"),
    (ensemble.StackingRegressor([("a", NUMBERS)], NUMBERS, cv=2), "one"),
    (OneVsRestClassifier(OURS), "multiclass"),
    (MultiOutputClassifier(OURS), "multilabel"),
    (MultiOutputRegressor(NUMBERS), "several"),
]


@pytest.mark.filterwarnings("ignore:Option zipmap is ignored")
@pytest.mark.parametrize(("around", "kind"), AROUND, ids=lambda v: str(v).split("(")[0])
def test_meta_estimators_around_ours_convert(around, kind):
    if isinstance(around, ensemble.AdaBoostClassifier) and skl2onnx.__version__ < "1.20":
        pytest.skip("that skl2onnx converts no AdaBoost of this scikit-learn")
    fitted = clone(around).fit(X, y := TARGETS[kind])
    first, *others = run(skl2onnx.to_onnx(fitted, X[:1]), {"X": X}).values()
    if not is_classifier(fitted):
        np.testing.assert_allclose(first.reshape(y.shape), fitted.predict(X), atol=1e-5)
        return
    assert (first == fitted.predict(X)).all()
    if hasattr(fitted, "predict_proba"):
        found = pd.DataFrame(others[0]) if isinstance(others[0][0], dict) else others[0]
        np.testing.assert_allclose(found, fitted.predict_proba(X), atol=1e-5)


@pytest.mark.parametrize("imports", ["onnxcustom, skl2onnx", "skl2onnx, onnxcustom"])
def test_either_may_be_imported_first_in_a_new_process(imports):
    code = f"import {imports}; skl2onnx.get_model_alias(onnxcustom.OnnxRegressor)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_converted_model_converts_again_behind_columns(frame, columns):
    y = TARGETS["multiclass"]
    features = columns.fit_transform(frame).astype("f")
    ours = from_sklearn(lm.LogisticRegression().fit(features, y), features, max_iter=3)
    pipeline = make_pipeline(columns, ours).fit(frame, y)
    model = skl2onnx.to_onnx(pipeline, frame[:1])
    feeds = {name.replace(" ", "_"): frame[[name]].to_numpy() for name in frame}
    np.testing.assert_allclose(
        run(model, feeds)["probabilities"], pipeline.predict_proba(frame), atol=1e-5
    )


def test_constants_go_into_the_converted_model():
    text = "g (float[N,4] x, float gain) => (float[N,1] y) { h = Mul(x, gain) y = MatMul(h, w) }"
    fitted = OnnxRegressor(parse(text, w=normal(4, 1)), constants={"gain": 3}, max_iter=2)
    converted = skl2onnx.to_onnx(fitted.fit(X, SIGNAL[:, 0]), X[:1])
    (found,) = run(converted, {"X": X}).values()
    np.testing.assert_allclose(found.ravel(), 3 * X @ fitted.weights_["w"][:, 0], atol=1e-5)
