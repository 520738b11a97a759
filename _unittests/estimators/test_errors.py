"""Bad input is named, and a fitted learner is left as it was."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_breast_cancer, load_diabetes

from onnxcustom import MLP, OnnxClassifier, OnnxRegressor
from onnxcustom.exceptions import ConvergenceError, ProviderError, UnsupportedModelError

from support import normal, parse
from support.twins import assert_close, network

X, LABELS, NUMBERS = normal(20, 4), np.arange(20) % 3, normal(20, 3)
QUICK = {"max_iter": 2, "tol": None, "random_state": 0}


def spoilt(array, value, dtype=float):
    array = array.astype(dtype)
    array.flat[7] = value
    return array


def assert_refused(learner, y, call, match, error=ValueError):
    twin = pickle.loads(pickle.dumps(learner))
    with pytest.raises(error, match=match):
        call()
    learner.set_params(**twin.get_params(deep=False))
    assert vars(learner).keys() >= vars(twin).keys()
    assert learner.history_ == twin.history_
    assert (learner.predict(X) == twin.predict(X)).all()
    assert_close(learner.partial_fit(X, y).weights_, twin.partial_fit(X, y).weights_, atol=0)


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize(
    ("changes", "match"),
    [
        ({"X": spoilt(X, np.nan)}, "X contains NaN"),
        ({"X": spoilt(X, -np.inf)}, "X contains infinity"),
        ({"X": spoilt(X, 1e39)}, "too large for the model's float32"),
        ({"X": np.ma.masked_less(X, 0)}, "masked"),
        ({"X": X[:0], "y": NUMBERS[:0]}, "0 sample"),
        ({"X": X[:, :3]}, "X has 3 features, but OnnxRegressor is expecting 4"),
        ({"X": X[:, 0]}, "Reshape your data"),
        ({"X": X.astype(str)}, "strings"),
        ({"X": None}, "must be an array"),
        ({"X": {"xx": X}}, "no input 'xx'.*'x'"),
        ({"X": {}}, r"lacks the model's input\(s\) \['x'\]"),
        ({"y": NUMBERS[:19]}, "y has 19 rows, but X has 20"),
        ({"y": NUMBERS[:, :2]}, "y has (the|another) shape"),
        ({"y": NUMBERS[:, 0]}, "y has (the|another) shape"),
        ({"y": NUMBERS[:, :1]}, "y has (the|another) shape"),
        ({"y": spoilt(NUMBERS, np.nan)}, "y contains NaN"),
        ({"y": spoilt(NUMBERS, 1e39)}, "too large"),
        ({"y": None}, "requires y"),
        ({"sample_weight": np.ones(3)}, "sample_weight has 3 rows"),
        ({"sample_weight": np.full(20, 1e-50)}, "Divide it by its largest"),
        ({"sample_weight": -np.ones(20)}, "Negative"),
        ({"sample_weight": spoilt(np.ones(20), np.nan)}, "sample_weight contains NaN"),
    ],
    ids=lambda v: v if isinstance(v, str) else "",
)
def test_bad_data(method, changes, match):
    learner = OnnxRegressor(network(), **QUICK).fit(X, NUMBERS)
    data = {"X": X, "y": NUMBERS} | changes
    assert_refused(learner, NUMBERS, lambda: getattr(learner, method)(**data), match)


@pytest.mark.parametrize(
    ("y", "match"),
    [
        (NUMBERS[:, 0], "continuous"),
        (np.arange(20) % 4, "scores 3 classes, but y has 4"),
        (np.array(["a", "b"] * 10), "scores 3 classes, but y has 2"),
        (np.array(["a", None] * 10), "NaN or None"),
        (pd.array(["a", None] * 10, "string"), "NaN or None"),
        (np.eye(3)[LABELS], "argmax"),
        (np.zeros((20, 2, 2)), "shape"),
    ],
    ids=lambda v: v if isinstance(v, str) else "",
)
def test_bad_labels(y, match):
    learner = OnnxClassifier(network(ending="Softmax"), **QUICK).fit(X, LABELS)
    assert_refused(learner, LABELS, lambda: learner.fit(X, y), match)


@pytest.mark.parametrize(
    ("params", "match"),
    [
        ({"optimizer": "adan"}, "optimizer='adan' is not known.*'adam'"),
        ({"optimizer": 3}, "must be a name or a BaseLearningUpdate"),
        ({"loss": "poisson"}, "OnnxRegressor"),
        ({"learning_rate": -1}, "learning_rate must be"),
        ({"learning_rate": "constant"}, "learning_rate must be a number or"),
        ({"max_iter": -1}, "max_iter must be an integer"),
        ({"batch_size": 2.5}, "batch_size must be an integer"),
        ({"shuffle": "no"}, "True or False"),
        ({"precision": "half"}, "'full', 'mixed' or 'int8'"),
        ({"class_weight": {7: 1}}, "not among the classes"),
        ({"class_weight": {0: -1}}, "not negative"),
        ({"trainable": ["w11"]}, "no weight matches 'w11'.*'w1'"),
        ({"frozen": ["*"]}, "no weight to train"),
        ({"frozen": 1}, "list of names"),
        ({"output": "zz"}, "no tensor 'zz'.*'z'"),
        ({"model": MLP((0,))}, "positive integers"),
        ({"model": MLP(activation="rlu")}, "activation must be"),
        ({"model": b""}, "is empty"),
        ({"model": network().SerializeToString()[:99]}, "truncated"),
        ({"model": b"version https://git-lfs.github.com/spec/v1\n"}, "Git LFS pointer"),
    ],
    ids=lambda v: v if isinstance(v, str) else "",
)
def test_bad_parameters(params, match):
    learner = OnnxClassifier(network(), **QUICK).fit(X, LABELS)
    assert_refused(learner, LABELS, lambda: learner.set_params(**params).fit(X, LABELS), match)


@pytest.mark.parametrize("n_threads", [0, -1, 1.5, "all"])
def test_threads_that_are_set_after_the_fit(n_threads):
    learner = OnnxClassifier(network(), **QUICK).fit(X, LABELS).set_params(n_threads=n_threads)
    with pytest.raises(ValueError, match="n_threads must be an integer"):
        learner.predict(X)


def test_too_few_rows_to_set_some_aside():
    with pytest.raises(ValueError, match=r"set aside all of n_samples=1.*X_val"):
        OnnxRegressor(network(), early_stopping=True).fit(X[:1], NUMBERS[:1])


def test_unknown_device():
    with pytest.raises(ProviderError):
        OnnxClassifier(device="abacus").fit(X, LABELS)


def test_several_outputs_need_a_choice():
    text = "g (float[N,4] x) => (float[N,3] a, float[N,3] b) { a = MatMul(x, w)  b = Tanh(a) }"
    model = parse(text, w=normal(4, 3))
    with pytest.raises(UnsupportedModelError, match=r"\['a', 'b'\].*output="):
        OnnxRegressor(model).fit(X, NUMBERS)
    assert abs(OnnxRegressor(model, output="b", **QUICK).fit(X, NUMBERS).predict(X)).max() <= 1


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_divergence_poisons_nothing(method):
    learner = OnnxRegressor(network(), optimizer="sgd", batch_size=2, **QUICK).fit(X, NUMBERS)
    assert_refused(
        learner,
        NUMBERS,
        lambda: getattr(learner.set_params(learning_rate=1000), method)(X, NUMBERS),
        "Lower learning_rate",
        ConvergenceError,
    )


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
@pytest.mark.parametrize("model", [MLP(standardize=False), MLP((), standardize=False)], ids=str)
def test_unscaled_features_with_a_huge_rate(optimizer, model):
    params = {"optimizer": optimizer, "learning_rate": 1000, "random_state": 0}
    for learner, (x, y) in (
        (OnnxClassifier(model, **params), load_breast_cancer(return_X_y=True)),
        (OnnxRegressor(model, **params), load_diabetes(return_X_y=True, scaled=False)),
    ):
        with pytest.raises(ConvergenceError, match="scale the features"):
            learner.fit(x, y)
        assert not hasattr(learner, "weights_") and not hasattr(learner, "n_features_in_")


def test_an_outlier_is_not_divergence():
    x = X.copy()
    x[-1] *= 1e4
    raw = MLP((), standardize=False)
    learner = OnnxRegressor(raw, batch_size=4, shuffle=False, **QUICK).fit(x, NUMBERS)
    assert learner.loss_curve_[0] > 1e5
