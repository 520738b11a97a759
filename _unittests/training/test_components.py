"""Each component on its own."""

import gc
import pickle

import numpy as np
import onnx
import pytest
from onnxruntime import OrtValue
from scipy.special import expit, rel_entr, softmax
from sklearn import metrics
from sklearn.base import clone
from sklearn.linear_model import SGDRegressor

from onnxcustom import MLP, OnnxRegressor, op
from onnxcustom import training as t
from onnxcustom.runtime import sessions

from support import normal, run

P, Y = normal(9, 3, dtype=float), normal(9, 3, dtype=float, seed=1)
LABELS, WEIGHTS = np.arange(9) % 3, np.arange(9.0)
COMPONENTS = [
    cls()
    for name in t.__all__
    if issubclass(cls := getattr(t, name), t.BaseLearningOnnx)
    and not name.startswith(("Base", "OnnxLoss"))
]


def by_row(function):
    return lambda y, p, sample_weight: np.average(function(y, p), weights=sample_weight)


def elastic(y, p, **weights):
    errors = (
        metrics.mean_absolute_error(y, p, **weights),
        metrics.mean_squared_error(y, p, **weights),
    )
    return 0.3 * errors[0] + 0.7 * errors[1]


def huber(y, p):
    error = abs(y - p)
    return np.where(error < 0.7, error**2 / 2, 0.7 * (error - 0.35)).mean(1)


@pytest.mark.parametrize("weights", [None, WEIGHTS])
@pytest.mark.parametrize(
    ("loss", "prediction", "target", "reference"),
    [
        (t.SquaredError(), P, Y, metrics.mean_squared_error),
        (t.AbsoluteError(), P, Y, metrics.mean_absolute_error),
        (t.ElasticError(0.3), P, Y, elastic),
        (t.Huber(0.7), P, Y, by_row(huber)),
        (t.Quantile(0.8), P, Y, lambda *a, **k: metrics.mean_pinball_loss(*a, alpha=0.8, **k)),
        (t.Poisson(), np.exp(P[:, 0]), LABELS * 1.0, metrics.mean_poisson_deviance),
        (t.LogLoss(), P, LABELS, lambda y, p, **k: metrics.log_loss(y, softmax(p, 1), **k)),
        (t.LogLoss(), P[:, :1], LABELS % 2, lambda y, p, **k: metrics.log_loss(y, expit(p), **k)),
        (t.Hinge(), P, LABELS, metrics.hinge_loss),
        (t.Hinge(), P[:, :1], LABELS % 2, metrics.hinge_loss),
        (
            t.KLDivergence(),
            P,
            np.eye(3)[LABELS] / 2 + [0.5, 0, 0],
            by_row(lambda y, p: rel_entr(y, softmax(p, 1)).sum(1)),
        ),
        (t.Cosine(), P, Y, by_row(lambda y, p: metrics.pairwise.cosine_distances(y, p).diagonal())),
    ],
    ids=lambda v: repr(v) if isinstance(v, t.BaseLearningOnnx) else "",
)
def test_loss_and_its_gradient(loss, prediction, target, reference, weights):
    value, gradient = loss(prediction, target, weights)
    assert value.numpy() == pytest.approx(reference(target, prediction, sample_weight=weights))
    step = 1e-6 * normal(*prediction.shape, dtype=float, seed=2)
    ahead, behind = (
        reference(target, prediction + d, sample_weight=weights) for d in (step, -step)
    )
    assert np.sum(gradient.numpy() * step) == pytest.approx((ahead - behind) / 2, rel=1e-5)


def test_binary_log_loss_at_zero_and_far_out():
    value, gradient = t.LogLoss()(np.array([[0], [1000], [-1000]], "f"), [1, 0, 0])
    assert value.numpy() == pytest.approx((np.log(2) + 1000) / 3)
    np.testing.assert_allclose(gradient.numpy().ravel() * 3, [-0.5, 1, 0], atol=1e-6)


def test_a_loss_refuses_what_it_would_broadcast():
    with pytest.raises(ValueError, match=r"needs a target \(9, 1\)"):
        t.SquaredError()(P[:, :1], Y[:, 0])
    with pytest.raises(ValueError, match="sample_weight must have"):
        t.SquaredError()(P, Y, WEIGHTS[:1])
    with pytest.raises(ValueError, match="from 0 to 2"):
        t.LogLoss()(P, LABELS + 1)
    with pytest.raises(ValueError, match="the gradient has the shape"):
        t.SGD()(t.SGD().start(P), Y[:1], 0.1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: t.L2()(P[:, :1], Y[:, 0]), "the gradient has the shape"),
        (lambda: t.SWA()(P, Y[:1], 1), "the average has the shape"),
        (lambda: t.L2()(OrtValue.ortvalue_from_numpy(LABELS)), "must hold floats, not int64"),
        (lambda: t.LogLoss()(P, OrtValue.ortvalue_from_numpy(LABELS + 1)), "from 0 to 2"),
        (lambda: t.Poisson()(np.exp(P), Y), "negative values"),
        (lambda: t.KLDivergence()(P, abs(Y)), "adding up to 1"),
        (lambda: t.SquaredError()(P, Y, WEIGHTS - 1), "must not be negative"),
        (lambda: t.Adam()(t.SGD().start(P), Y, 0.1), r"not from Adam\(\).start"),
    ],
)
def test_arguments_that_have_no_right_result_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_whole_numbers_count_as_floats():
    assert t.SquaredError()([1, 2], [1.5, 2])[0].numpy() == 0.125
    assert t.L2(0.5)([2, -4])[0].numpy() == 5
    assert t.SWA()([1], [4], 1).numpy() == 2.5
    assert t.SGD()(t.SGD().start([1]), [0.5], 0.5)["weight"].numpy() == 0.75


@pytest.mark.parametrize("slots", [("average",), ("accumulated",), ("gradient",), "m", ("m", "m")])
def test_a_slot_cannot_share_another_tensor(slots):
    update = type("Mine", (t.BaseLearningUpdate,), {"slots": slots})()
    with pytest.raises(ValueError, match="Mine's slots must be a tuple of different names"):
        OnnxRegressor(optimizer=update).fit(P, Y)


def test_an_update_must_keep_the_shape():
    class Summed(t.BaseLearningUpdate):
        def update(self, weight, g, rate):
            return op.ReduceSum(weight - rate * g, keepdims=0)

    with pytest.raises(TypeError, match="in the weight's shape"):
        OnnxRegressor(optimizer=Summed()).fit(P, Y)


def test_the_elements_of_a_penalty_are_added_up():
    class Squares(t.BaseLearningPenalty):
        def penalty(self, weight):
            return weight * weight

    ours, built_in = (
        OnnxRegressor(MLP(()), penalty=penalty, max_iter=2, tol=None, random_state=0).fit(P, Y)
        for penalty in (Squares(), t.L2(2))
    )
    np.testing.assert_allclose(ours.loss_curve_, built_in.loss_curve_)


@pytest.mark.parametrize(
    ("penalty", "name"), [(t.L1(0.1), "l1"), (t.L2(0.1), "l2"), (t.ElasticNet(0.1), "elasticnet")]
)
def test_penalty_pulls_as_in_sgd_regressor(penalty, name):
    weight = np.array([2.0, -3.0])
    theirs = SGDRegressor(
        penalty=name, alpha=0.1, learning_rate="constant", eta0=1e-3, max_iter=1, tol=None
    )
    # scikit-learn only penalises the weights of features that are not zero.
    theirs.fit([[1e-9, 1e-9]], [0], coef_init=weight.copy())
    _, gradient = penalty(weight, np.ones(2))
    np.testing.assert_allclose(gradient.numpy() - 1, (weight - theirs.coef_) / 1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (t.Constant(0.3), [0.3] * 3),
        (t.InverseScaling(0.3, 0.5), [0.3, 0.15, 0.03]),
        (t.Optimal(0.5, t0=1), [2, 0.5, 0.02]),
        (t.Optimal(1e-4), [10, 1e4 / 1003, 1e4 / 1099]),
        (t.CosineDecay(1, 6, 0.5), [1, 0.75, 0.5]),
        (t.Warmup(t.Exponential(1, 0.5), 2), [0.5, 0.5, 0.5**97]),
    ],
    ids=str,
)
def test_schedule(schedule, expected):
    assert [schedule(step).numpy() for step in (0, 3, 99)] == pytest.approx(expected)


@pytest.mark.parametrize("component", COMPONENTS, ids=repr)
def test_saves_a_standard_graph_and_clones(component, tmp_path):
    component.save(tmp_path / "graph.onnx")
    model = onnx.load(tmp_path / "graph.onnx")
    onnx.checker.check_model(model, full_check=True)
    feeds = {}
    for item in model.graph.input:
        tensor = item.type.tensor_type
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        feeds[item.name] = np.ones([dim.dim_value or 3 for dim in tensor.shape.dim], dtype)
    assert all(np.isfinite(array).all() for array in run(model, feeds).values())
    assert clone(component).get_params() == component.get_params()


def test_repr_shows_the_settings():
    assert repr(t.Warmup(t.Step(gamma=0.5), 3)) == "Warmup(schedule=Step(gamma=0.5), steps=3)"


@pytest.mark.parametrize("component", [t.SGD(1), t.Huber(0), t.L1("1"), t.SWA(0), t.Optimal(t0=-1)])
def test_bad_settings_are_named(component):
    with pytest.raises(ValueError, match=rf"{type(component).__name__}'s \w+ must be"):
        component.to_onnx()


def test_pickle_holds_the_graphs_and_rebuilds_the_session(monkeypatch):
    loss = t.Huber(0.5)
    expected = loss(P, Y)[0].numpy()
    twin = pickle.loads(pickle.dumps(loss))
    monkeypatch.setattr(t.Huber, "loss", None)
    assert twin.n_binds == 0
    assert twin(P, Y)[0].numpy() == expected


def test_new_settings_take_effect():
    loss = t.Huber(0.5)
    loss(P, Y)
    assert loss.set_params(delta=2)(P, Y)[0].numpy() == t.Huber(2)(P, Y)[0].numpy()


def test_bound_buffers_are_not_bound_again(monkeypatch):
    adam, gradient = t.Adam(), OrtValue.ortvalue_from_numpy(Y)
    state, spare, rate = adam.start(P), adam.start(P), np.array(0.1)
    fresh = adam.start(P)
    for step in range(6):
        if step == 2:
            binds = adam.n_binds
            monkeypatch.setattr(sessions.ort, "InferenceSession", None)
        state, spare = adam(state, gradient, rate, out=spare), state
    assert adam.n_binds == binds
    for _ in range(6):
        fresh = adam(fresh, gradient, rate)
    assert (state["weight"].numpy() == fresh["weight"].numpy()).all()
    adam.clear_bindings()
    assert adam.n_binds == 0


def test_one_buffer_as_input_and_output_is_refused():
    state = t.SGD().start(P)
    with pytest.raises(ValueError, match="also an input"):
        t.SGD()(state, Y, 0.1, out=state)


def test_results_are_not_overwritten_by_later_calls():
    penalty = t.L2(1.0)
    first = penalty(P)[1]
    penalty(Y)
    gc.collect()
    np.testing.assert_allclose(first.numpy(), P)


def test_another_array_at_the_same_address():
    penalty, memory = t.L2(2.0), np.arange(6.0)
    for array in (memory, memory[:3], memory.reshape(3, 2), memory.view("f")[:6], memory[::2]):
        assert penalty(array)[0].numpy() == pytest.approx(np.sum(array**2))
    for size in range(1, 30):  # each is freed by the caller, and its address is free to be reused
        assert penalty(np.ones(size % 5 + 1))[0].numpy() == size % 5 + 1
    for value in (1.0, 2.0):  # a change in place shows, whether or not a copy had to be bound
        memory[:] = value
        assert penalty(memory)[0].numpy() == 2 * penalty(memory[::2])[0].numpy() == 6 * value**2
