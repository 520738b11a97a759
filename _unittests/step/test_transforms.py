"""Gradient accumulation, mixed precision, and float16 models."""

import pickle

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from onnxcustom import OnnxClassifier, OnnxRegressor
from onnxcustom import training as t

from support import normal, parse, run
from support.twins import assert_close, network

X, LABELS, NUMBERS = normal(70, 4), np.arange(70) % 3, normal(70, 3)
PLAIN = {"batch_size": 24, "max_iter": 3, "tol": None, "learning_rate": 0.05, "random_state": 0}


@pytest.mark.parametrize("weights", [None, np.arange(70) // 9])
@pytest.mark.parametrize(
    "params",
    [
        {"optimizer": "sgd"},
        {"penalty": t.L2(0.1), "clip_norm": 0.2, "average": t.EMA(0.7)},
        {"learning_rate": t.Exponential(0.05, 0.7)},
    ],
    ids=["plain", "penalised", "scheduled"],
)
def test_accumulation_equals_the_larger_batch(params, weights):
    large = OnnxClassifier(network(), **PLAIN | params).fit(X, LABELS, weights)
    small = OnnxClassifier(network(), **PLAIN | params | {"batch_size": 8, "accumulate": 3})
    assert_close(small.fit(X, LABELS, weights).weights_, large.weights_)
    assert small.loss_curve_ == pytest.approx(large.loss_curve_, rel=1e-5)
    with pytest.raises(ValueError, match="accumulate"):
        small.training_step(X, LABELS)


def line(w):
    return parse("g (float[N,4] x) => (float[N,3] y) { y = MatMul(x, w) }", w=w)


def half(array):
    return array.astype(np.float16).astype(np.float32)


def test_mixed_precision_rounds_where_float16_would():
    w, y = normal(4, 3), X @ normal(4, 3) + 0.1 * NUMBERS
    params = PLAIN | {"optimizer": "sgd", "learning_rate": 1.0, "batch_size": 70, "max_iter": 1}
    mixed = OnnxRegressor(line(w), precision="mixed", **params).fit(X, y).weights_["w"]
    g = half((half(half(X) @ half(w)) - y) * np.float32(2 * 2**16 / y.size))
    expected = w - half(half(X).T @ g) / 2**16
    full = OnnxRegressor(line(w), **params).fit(X, y).weights_["w"]
    assert mixed.dtype == np.float32
    assert abs(mixed - expected).max() < 1e-6 < 3e-5 < abs(mixed - full).max()


def test_a_step_that_overflows_is_skipped_and_the_scale_comes_down():
    w, y = normal(4, 3), 100 * NUMBERS
    learner = OnnxRegressor(line(w), precision="mixed", **PLAIN | {"batch_size": 70})
    state = learner.partial_fit(X, y).training_step(X, y).state
    assert (state["w"] == w).all() and state["optimizer.step"] == 0
    assert state["loss_scale.value"] == 2**15
    learner = pickle.loads(pickle.dumps(learner))
    for _ in range(12):
        learner.partial_fit(X, y)
    assert learner.loss_curve_[-1] < learner.loss_curve_[0]


def test_the_scale_grows_after_a_quiet_spell():
    params = {"precision": "mixed", "learning_rate": 1e-3, "batch_size": 1}
    learner = OnnxRegressor(line(np.zeros((4, 3), "f")), **params)
    x, y = np.zeros((2000, 4), "f"), np.zeros((2000, 3))
    assert learner.partial_fit(x, y).training_step(x, y).state["loss_scale.value"] == 2**17


@pytest.mark.parametrize("extra", [{}, {"batch_size": 8, "accumulate": 3}])
def test_mixed_precision_stays_near_full_precision(extra):
    model = parse(
        """g (float[N,1,2,2] x) => (float[N,3] y) {
            c = Conv(x, k, kb)  r = Tanh(c)  f = Flatten(r)  y = Gemm<beta=2.0>(f, w, b)
        }""",
        k=normal(4, 1, 2, 2),
        kb=normal(4),
        w=normal(4, 3),
        b=normal(3),
    )
    params = PLAIN | {"optimizer": "sgd", "max_iter": 6}
    full = OnnxClassifier(model, **params).fit(X, LABELS)
    mixed = OnnxClassifier(model, precision="mixed", **params | extra).fit(X, LABELS)
    assert_close(mixed.weights_, full.weights_, atol=2e-3)
    assert mixed.loss_curve_ != full.loss_curve_


def test_mixed_precision_needs_float32():
    with pytest.raises(ValueError, match=r"precision='mixed'.*float32"):
        OnnxRegressor(precision="mixed").fit(X.astype(float), NUMBERS)


def test_a_float16_model_trains_through_float32_masters():
    text = "g (float[N,4] x) => (float16[N,3] y) { h = Cast<to=10>(x)  y = MatMul(h, w) }"
    model = parse(text, w=np.ones((4, 3), np.float16))
    # Each step is far too small to change a float16 number near 1.
    params = PLAIN | {"learning_rate": 1e-5, "batch_size": 7, "max_iter": 30}
    learner = OnnxRegressor(model, **params).fit(X, NUMBERS)
    wide = OnnxRegressor(line(np.ones((4, 3), "f")), **params).fit(X, NUMBERS)
    assert_close(learner.weights_, wide.weights_, atol=1e-6)
    exported = learner.to_onnx()
    onnx.checker.check_model(exported, full_check=True)
    stored = numpy_helper.to_array(exported.graph.initializer[0])
    assert stored.dtype == np.float16 and (stored < 1).all()
    np.testing.assert_allclose(run(exported, {"x": X})["y"], learner.predict(X), atol=1e-2)
