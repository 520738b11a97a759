"""Random graphs, against finite differences of the same graphs on plain onnxruntime."""

import itertools

import numpy as np
import pytest
from hypothesis import Phase, assume, event, given, reject, settings
from hypothesis import strategies as st

from onnxcustom import OnnxRegressor, gradient
from onnxcustom.autodiff import registry
from onnxcustom.exceptions import UnsupportedModelError

from support import run, untraced
from support.random_graphs import grown, prediction, reference
from support.sketches import Sketch, Unfit

# element type: the step of the differences, and the error to allow beyond their own doubt
PRECISION = {np.float32: (2**-8, 5e-3), np.float64: (2**-16, 1e-5)}
EXAMPLES = min(settings().max_examples, 2500)  # so that a long run takes about five minutes


@pytest.fixture(autouse=True)
def without_coverage():
    with untraced():
        yield


def differences(function, point, name):
    """The slope by each element of a tensor, and the error to allow for it.

    That grows wherever steps of two lengths tell of other slopes or curvatures, as at a kink.
    """
    x = point[name]
    step, tolerance = PRECISION[x.dtype.type]
    centre, changes = function(point), np.zeros((4, x.size))
    for (row, multiple), i in itertools.product(enumerate((-2, -1, 1, 2)), range(x.size)):
        moved = x.copy()
        moved.flat[i] += multiple * step
        changes[row, i] = (function(point | {name: moved}) - centre) / step
    assume(np.isfinite(changes).all())
    a, b, c, d = changes.reshape(4, *x.shape)
    slopes = (c - b) / 2
    doubt = abs(slopes - (d - a) / 4) + abs(c + b - (d + a) / 4)
    return slopes, 2 * doubt + tolerance * abs(slopes).max(initial=1)


def assert_within(found, expected, bound, what):
    assert found.shape == expected.shape, what
    assert (abs(found - expected) <= bound).all(), f"{what}: {found}, not {expected}"


def check_gradient(data):
    g = Sketch(data.draw, runs=2)
    g.pool.append(g.variable(g.sizes()))
    outputs = list(dict.fromkeys([*grown(g), g.pick()]))
    forward = reference(g, outputs)
    wrt = [x.name for x in g.shuffled(g.variables)[g.integer(0, len(g.variables) // 2) :]]
    try:
        backward = gradient(g.model(outputs), wrt)
    except UnsupportedModelError as error:
        assert "is not known" in str(error)
        event("refused for an unknown rank")
        reject()
    for i in range(g.runs):
        seeds = [g.random(y.shape)[i] for y in outputs]

        def objective(point, seeds=seeds):
            return sum(np.sum(y.astype(float) * seed) for y, seed in zip(forward(point), seeds))

        feeds = g.feeds(i) | {f"{y.name}_grad": seed for y, seed in zip(outputs, seeds)}
        expected = {name: differences(objective, g.feeds(i, g.variables), name) for name in wrt}
        for optimize in (False, True):
            found = list(run(backward, feeds, optimize=optimize).values())
            for value, y in zip(found, outputs):
                assert_within(value, y.arrays[i], 1e-3, y.name)
            for value, name in zip(found[len(outputs) :], wrt):
                assert_within(value, *expected[name], f"{name} in run {i}, {optimize=}")


def check_fit(data):
    g = Sketch(data.draw, runs=4, trains=True)
    # Up to three batches, the last one short. `fit` may also try the model on 1, 2 or 3 rows.
    rows = g.choice([(3, 3, 2, 1), (2, 2, 1, 3)])
    shape = [g.fixed(g.integer(1, 4)) for _ in range(g.integer(1, 3))]
    x = g.tensor(g.random([rows, *shape]))
    g.inputs[x] = ["N", *(size[0] for size in shape)]
    g.pool += [g.variable(g.broadcasting(x.shape, widens=False))]
    try:
        g.pool += [x, g.node(g.choice(["Mul", "Add"]), x, *g.pool)]
        y = prediction(g, x, grown(g))
    except Unfit:
        reject()
    forward, targets = reference(g, [y]), g.random([rows])
    start = weights = {w.name: w.arrays[0] for w in g.variables}
    bounds, rate = dict.fromkeys(weights, 0), None
    n_steps = g.choice([3, 1, 2])
    for batch, target in zip(x.arrays[:n_steps], targets):

        def loss(point, target=target):
            return np.mean((forward(point)[0].astype(float) - target) ** 2)

        found = {name: differences(loss, weights | {x.name: batch}, name) for name in weights}
        rate = rate or 0.02 / max(abs(slopes).max(initial=1) for slopes, _ in found.values())
        weights = {k: np.asarray(w - rate * found[k][0], g.dtype) for k, w in weights.items()}
        bounds = {name: bound + rate * found[name][1] for name, bound in bounds.items()}
    moving = [name for name in start if (weights[name] != start[name]).any()]
    assume(moving)
    learner = OnnxRegressor(g.model([y]), trainable=moving, optimizer="sgd", max_iter=1, tol=None)
    learner.set_params(learning_rate=float(rate), batch_size=rows[0], shuffle=False)
    try:
        learner.fit(np.concatenate(x.arrays[:n_steps]), np.concatenate(targets[:n_steps]))
    except UnsupportedModelError as error:
        assert "is not known" in str(error)
        reject()
    for name in moving:
        found, expected = learner.weights_[name] - start[name], weights[name] - start[name]
        assert_within(found, expected, bounds[name] + 3e-7, name)


@settings(max_examples=3 * EXAMPLES // 2)
@given(st.data())
def test_gradient(data):
    check_gradient(data)


@settings(max_examples=EXAMPLES // 2)
@given(st.data())
def test_steps_of_sgd(data):
    check_fit(data)


@pytest.mark.parametrize("check", [check_gradient, check_fit])
def test_a_rule_that_is_off_by_three_percent_is_caught(check, monkeypatch):
    monkeypatch.setitem(registry.RULES, ("", "Add"), lambda node, g: (1.03 * g, 1.03 * g))
    with pytest.raises(AssertionError, match=", not "):
        settings(phases=[Phase.generate], report_multiple_bugs=False)(given(st.data())(check))()
