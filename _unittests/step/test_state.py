"""No name in a model can clash with what the optimizer keeps; and weights update by group."""

import pickle

import numpy as np
import pytest

from onnxcustom import OnnxRegressor
from onnxcustom.step import graph
from onnxcustom.step.groups import WeightGroup
from onnxcustom.step.state import Key
from onnxcustom.stored.migrations import upgraded_state
from onnxcustom.training import EMA, SGD, Constant, ReduceOnPlateau

from support import normal, parse, run

X, Y = normal(9, 2), normal(9, 2, seed=1)
W, V = normal(2, 2), normal(2, 2, seed=1)
NAMES = ["w.sum", "w.squares", "w.average", "w_next", "optimizer.step", "average.count", "loss"]


def learner(name="v", **params):
    text = f'g (float[N,2] x) => (float[N,2] y) {{ h = MatMul(x, w) y = MatMul(h, "{name}") }}'
    defaults = {"max_iter": 2, "tol": None, "shuffle": False, "average": EMA(0.5)}
    return OnnxRegressor(parse(text, w=W, **{name: V}), learning_rate=0.1, **defaults | params)


@pytest.fixture(scope="module")
def expected():
    return learner(max_iter=4).fit(X, Y).predict(X)


@pytest.mark.parametrize("name", NAMES)
def test_any_name_trains_pickles_and_resumes(name, expected, tmp_path):
    stored = pickle.dumps(learner(name).fit(X, Y))
    unpickled = pickle.loads(stored).partial_fit(X, Y).partial_fit(X, Y)
    learner(name, checkpoint=tmp_path).fit(X, Y)
    resumed = learner(name, checkpoint=tmp_path, max_iter=4).fit(X, Y)
    for found in (unpickled, resumed):
        np.testing.assert_allclose(found.predict(X), expected, atol=1e-6)


@pytest.mark.parametrize("name", NAMES)
def test_any_name_trains_in_an_exported_step(name, expected):
    step = learner(name).training_step(X, Y)
    for _ in range(4):
        results = run(step.model, step.state | {"x": X, "target": Y})
        step.state.update({key: results[f"{key}_next"] for key in step.state})
    np.testing.assert_allclose(learner(name).load_state(step, X, Y).predict(X), expected, atol=1e-6)


def test_only_the_name_that_clashes_is_changed():
    state = learner("w.sum", average=None).training_step(X, Y).state
    assert set(state) == {
        *("w", "w.sum#2", "w.squares", "optimizer.step"),
        *("w.sum", "w.sum.sum", "w.sum.squares"),
    }
    np.testing.assert_array_equal(state["w.sum"], V)


def test_the_joined_names_of_format_1_are_taken_apart():
    stored = {"a.b": W, "a.b.sum": W, "a.sum": W, "optimizer.sum": W, "optimizer.step": np.array(1)}
    assert list(upgraded_state(stored, {"a", "a.b", "optimizer"})) == [
        *(Key("a.b"), Key("a.b", "sum"), Key("a", "sum")),
        *(Key("optimizer", "sum"), Key("", "optimizer.step")),
    ]


def test_each_group_has_its_own_rate_and_update(monkeypatch):
    groups = [
        WeightGroup("w", (Key("w"),), Constant(0.1), SGD(0.5)),
        WeightGroup("v", (Key("v"),), ReduceOnPlateau(0.01), SGD()),
    ]
    monkeypatch.setattr(graph, "weight_groups", lambda *_: groups)
    found = learner(average=None, max_iter=3).fit(X, Y).weights_
    w, v, velocity = W, V, 0
    for _ in range(3):
        g = 2 * (X @ w @ v - Y) / Y.size
        velocity = 0.5 * velocity + X.T @ g @ v.T
        w, v = w - 0.1 * velocity, v - 0.01 * (X @ w).T @ g
    np.testing.assert_allclose([found["w"], found["v"]], [w, v], atol=1e-6)
