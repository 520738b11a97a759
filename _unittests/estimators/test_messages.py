"""Errors fit on a screen however large the model or the data, and memory that runs out says so."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

from onnxcustom import MLP, Head, OnnxClassifier, OnnxLearner, OnnxRegressor, from_sklearn
from onnxcustom.data.rows import Rows

from support import normal, parse

MANY = 300
X, Y = normal(MANY, 2), normal(MANY, 2)
NAMES = [f"a rather long name, number {i}" for i in range(MANY)]
WEIGHTS = {f"encoder_layer_{i}_weight": normal(2, 2, seed=i) for i in range(MANY)}
WIDE = pd.DataFrame(normal(4, MANY), columns=NAMES)
ONCE = {"max_iter": 1, "tol": None}


def chain(between):
    layers = (f"p{i} = MatMul(h{i}, {w}) h{i + 1} = {between}(p{i})" for i, w in enumerate(WEIGHTS))
    body = f"{' '.join(layers)} y = MatMul(h{MANY}, last)"
    return parse(f"g (float[N,2] h0) => (float[N,2] y) {{ {body} }}", last=normal(2, 2), **WEIGHTS)


def fan():
    outputs = ", ".join(f"float[N,2] output_{i}" for i in range(MANY))
    body = " ".join(f"output_{i} = MatMul(x, {w})" for i, w in enumerate(WEIGHTS))
    return parse(f"g (float[N,2] x) => ({outputs}) {{ {body} }}", **WEIGHTS)


def funnel():
    names = [f"input_{i}" for i in range(MANY)]
    inputs = ", ".join(f"float[N,1] {name}" for name in names)
    body = f"x = Concat<axis=1>({', '.join(names)}) y = MatMul(x, w)"
    return parse(f"g ({inputs}) => (float[N,2] y) {{ {body} }}", w=normal(MANY, 2))


def named(**params):
    return OnnxClassifier(MLP(()), **ONCE | params).fit(X, NAMES)


CASES = {
    r"(?s)no gradient for .*more node.*can be trained are \['last'\]": lambda: OnnxRegressor(
        chain("com.microsoft.Inverse")
    ).fit(X, Y),
    "float outputs": lambda: OnnxRegressor(fan()).fit(X, Y),
    "which of the float outputs": lambda: OnnxLearner(fan()).fit(X, Y),
    "Choose the tensor": lambda: OnnxRegressor(Head(fan())).fit(X, Y),
    "lacks": lambda: OnnxRegressor(funnel()).fit({"input_0": X[:, :1]}, Y),
    "does not fill": lambda: OnnxRegressor(funnel()).fit(X, Y),
    "no column": lambda: OnnxRegressor(funnel()).fit(WIDE, Y[:4]),
    "position 0": lambda: from_sklearn(Ridge().fit(WIDE, Y[:4]), WIDE).fit(
        WIDE[NAMES[::-1]], Y[:4]
    ),
    "not among the classes": lambda: named(class_weight={"other": 2}),
    "not negative": lambda: named(class_weight=dict.fromkeys(NAMES, -1)),
    "not the same as before": lambda: named().partial_fit(X, NAMES, classes=[*NAMES, "other"]),
    "scores 2 classes": lambda: OnnxClassifier(fan(), output="output_0").fit(X, NAMES),
    "must hold numbers": lambda: named().predict(np.full((2, 2), "word " * 5000, object)),
    "a row for each sample": lambda: named().predict("word " * 5000),
    "Complex": lambda: named().predict(X + 1j),
}


@pytest.mark.parametrize("message", CASES)
def test_an_error_fits_on_a_screen(message):
    with pytest.raises(ValueError, match=message) as raised:
        CASES[message]()
    assert len(str(raised.value)) < 1500


def test_the_runtime_runs_out_of_memory():
    text = """g (float[N,2] x) => (float[N,2] y) {
        h = MatMul(x, w) u = Unsqueeze(h, axes) t = Expand(u, times) s = Sin(t)
        y = ReduceMax<keepdims=0>(s, axes)
    }"""
    learner = OnnxRegressor(parse(text, w=normal(2, 2), axes=[2], times=[1, 1, 1 << 48]), **ONCE)
    with pytest.raises(MemoryError, match=r"out of memory.*batch_size"):
        learner.fit(X, Y)
    assert not hasattr(learner, "n_iter_")


@pytest.mark.parametrize("method", ["fit", "partial_fit", "score"])
def test_numpy_runs_out_of_memory(method, monkeypatch):
    learner = OnnxRegressor(**ONCE).fit(X, Y)
    monkeypatch.setattr(Rows, "take", lambda *_: np.empty(1 << 60, np.uint8))
    with pytest.raises(MemoryError, match=r"Unable to allocate 1\.00 EiB.*batch_size"):
        getattr(learner, method)(X, Y)
