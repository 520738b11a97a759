"""Steps that do not depend on the units of the columns."""

import pickle
import warnings

import numpy as np
import pytest
import torch
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neural_network import MLPClassifier

import onnxcustom as oc

from support import normal, parse
from support.twins import assert_close

pytestmark = pytest.mark.filterwarnings("error")
UNITS = np.logspace(-2, 3, 8)
Z, LABELS = make_classification(3000, 8, n_informative=5, class_sep=1.5, random_state=0)
RAW, OLD, HELD_OUT = (Z + 2) * UNITS, slice(1000), slice(2000, None)
CALLS = [slice(start, start + 100) for start in range(1000, 2000, 100)]


def in_service(model, y, **params):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.fit(RAW[OLD], y[OLD])
    return oc.from_sklearn(model, RAW[:20], random_state=0, **params)


def line(w):
    text = "g (double[N,8] x) => (double[N,1] y) { y = Gemm(x, w, b) }"
    return parse(text, w=w[:, None], b=np.zeros(1))


@pytest.mark.parametrize(
    "model",
    [LogisticRegression(solver="newton-cholesky"), MLPClassifier((32,), random_state=0)],
    ids=["logistic", "mlp"],
)
def test_partial_fit_does_not_spoil_a_model_on_raw_columns(model):
    learner = in_service(model, LABELS)
    for rows in CALLS:
        learner.partial_fit(RAW[rows], LABELS[rows])
    scores = (m.score(RAW[HELD_OUT], LABELS[HELD_OUT]) for m in (learner, model))
    assert next(scores) > next(scores) - 0.02


def test_partial_fit_and_fit_follow_a_drift():
    before, after = (1e4 * Z @ normal(8, seed=seed) + 1e5 for seed in (1, 2))
    learner = in_service(model := Ridge(), before)
    assert model.score(RAW[HELD_OUT], after[HELD_OUT]) < 0
    for rows in CALLS * 10:
        learner.partial_fit(RAW[rows], after[rows])
    assert learner.score(RAW[HELD_OUT], after[HELD_OUT]) > 0.8
    learner.fit(RAW[OLD], after[OLD])
    assert learner.score(RAW[HELD_OUT], after[HELD_OUT]) > 0.999


def test_other_units_give_the_same_predictions():
    w, y = np.ones(8), Z @ normal(8, seed=1)
    plain = oc.OnnxRegressor(line(w), random_state=0).partial_fit(Z, y)
    scaled = oc.OnnxRegressor(line(w / UNITS * 50), random_state=0).partial_fit(Z * UNITS, 50 * y)
    assert plain.score(Z, y) > 0.2
    np.testing.assert_allclose(scaled.predict(Z * UNITS) / 50, plain.predict(Z), atol=1e-3)


def test_it_is_adam_on_weights_over_their_scales():
    x, y = RAW[:64], Z[:64, :1]
    given = {"learning_rate": 0.05, "precondition": True, "shuffle": False, "batch_size": 64}
    learner = oc.OnnxRegressor(line(np.zeros(8)), frozen="b", **given).partial_fit(x, y)
    scale = np.abs(learner.weights_["w"]) / 0.05  # Adam's first step is the rate itself
    expected = y.std() / np.sqrt(8 * np.mean(x**2, 0))
    np.testing.assert_allclose(scale[:, 0], expected, rtol=0.4)  # it is measured by random probes

    v, scale = torch.zeros(8, 1, dtype=torch.float64, requires_grad=True), torch.tensor(scale)
    optimizer = torch.optim.Adam([v], 0.05)
    for _ in range(5):
        optimizer.zero_grad()
        (torch.tensor(x) @ (v * scale) - torch.tensor(y)).square().mean().backward()
        optimizer.step()
    for _ in range(4):
        learner = pickle.loads(pickle.dumps(learner)).partial_fit(x, y)
    assert_close({"w": learner.weights_["w"] / scale.numpy()}, {"w": v.detach().numpy()}, 1e-5)


def test_a_column_that_is_quiet_in_these_rows_gets_no_huge_weight():
    x = Z * [1e-6, *[1] * 7]
    learner = oc.OnnxRegressor(line(np.ones(8)), random_state=0).partial_fit(x, -Z.sum(1))
    assert np.abs(learner.weights_["w"]).max() < 20


def test_the_step_suits_the_target_with_the_least_spread():
    y = np.c_[Z @ normal(8) / 100, Z @ normal(8, seed=1) * 1000 + 1e5]
    learner = in_service(Ridge(1e-6), y)
    for rows in CALLS:
        learner.partial_fit(RAW[rows], y[rows])
    assert learner.score(RAW[HELD_OUT], y[HELD_OUT]) > 0.9


@pytest.mark.parametrize(("wild", "weight"), [(1, 1), (100, 0)], ids=["outlier", "left out"])
def test_wild_targets_do_not_set_the_size_of_the_steps(wild, weight):
    y = Z @ normal(8) + normal(3000)
    learner, weights = in_service(model := Ridge(), y), np.ones(300)
    given = y[:300].copy()
    given[:wild], weights[:wild] = 1e6, weight
    learner.partial_fit(RAW[:300], given, weights)
    assert (
        learner.score(RAW[HELD_OUT], y[HELD_OUT]) > model.score(RAW[HELD_OUT], y[HELD_OUT]) - 0.05
    )


def test_a_head_on_a_model_that_standardizes_learns_a_raw_target():
    trunk, y = oc.OnnxClassifier(random_state=0).fit(RAW[OLD], LABELS[OLD]), 1e3 * Z[OLD, 0] + 1e4
    learner = oc.OnnxRegressor(oc.Head(trunk), trainable="head.*", random_state=0)
    assert learner.fit(RAW[OLD], y).score(RAW[OLD], y) > 0.5
