"""A loss that the user wrote as an ONNX model."""

import pickle

import numpy as np
import onnx
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import softmax

from onnxcustom import MLP, OnnxClassifier, OnnxLearner, OnnxRegressor
from onnxcustom.training import OnnxLoss

from support import normal, parse, run

X = normal(20, 3, dtype=float)
Y = X @ [1.0, 2, 3]
SGD = {"optimizer": "sgd", "learning_rate": 0.1, "max_iter": 3, "tol": None, "random_state": 0}
SQUARE = "e = Sub(p, t) l = Mul(e, e)"
MEAN_SQUARE = parse(
    f"g (double[N,K] p, double[N,K] t) => (double m) {{ {SQUARE} m = ReduceMean<keepdims=0>(l) }}"
)
CROSS_ENTROPY = parse(
    """g (double[N,K] p, int64[N] t) => (double[N] l) {
    l = SoftmaxCrossEntropyLoss<reduction="none">(p, t) }"""
)


def squared(shape):
    return parse(f"g (double{shape} p, double{shape} t) => (double{shape} l) {{ {SQUARE} }}")


def assert_trains_alike(cls, loss, built_in, y, weight=None):
    found, expected = (
        cls(MLP((4,), standardize=False), loss=one, **SGD).fit(X, y, weight)
        for one in (OnnxLoss(loss), built_in)
    )
    assert_allclose(found.loss_curve_, expected.loss_curve_)
    for name, array in expected.weights_.items():
        assert_allclose(found.weights_[name], array, atol=1e-12)


@pytest.mark.parametrize("cls", [OnnxRegressor, OnnxLearner])
@pytest.mark.parametrize("shape", ["[N]", "[N,1]", "[N,K]", "[1,1]"])
def test_in_regression(cls, shape):
    assert_trains_alike(cls, squared(shape), "squared_error", Y, np.arange(20))


@pytest.mark.parametrize("count", [2, 3])
def test_in_classification(count):
    labels = np.array(["a", "b", "c"])[X[:, :count].argmax(1)]
    assert_trains_alike(OnnxClassifier, CROSS_ENTROPY, "log_loss", labels, np.arange(20))


def test_one_number_for_the_batch_rules_out_weights():
    assert_trains_alike(OnnxRegressor, MEAN_SQUARE, "squared_error", X)
    with pytest.raises(ValueError, match="cannot be weighted"):
        OnnxRegressor(loss=OnnxLoss(MEAN_SQUARE)).fit(X, Y, np.ones(20))
    loss = OnnxLoss(MEAN_SQUARE)
    assert_allclose(loss(X, 0 * X)[1].numpy(), 2 * X / X.size)
    with pytest.raises(ValueError, match="cannot be weighted"):
        loss(X, X, np.ones(20))


def test_a_target_of_another_shape():
    gaussian = parse(
        """g (double[N,2] p, double[N,1] t) => (double[N,1] l) {
        centre, log_variance = Split<axis=1, num_outputs=2>(p) e = Sub(centre, t) s = Mul(e, e)
        variance = Exp(log_variance) q = Div(s, variance) sum = Add(q, log_variance)
        l = Mul(sum, half) }""",
        half=np.array([[0.5]]),
    )
    start = 0.1 * normal(3, 2, dtype=float)
    model = parse("g (double[N,3] x) => (double[N,2] y) { y = MatMul(x, w) }", w=start)
    w = torch.tensor(start, requires_grad=True)
    centre, log_variance = (torch.tensor(X) @ w).T
    torch.nn.functional.gaussian_nll_loss(centre, torch.tensor(Y), log_variance.exp()).backward()
    fitted = OnnxRegressor(model, loss=OnnxLoss(gaussian), **SGD | {"max_iter": 1}).fit(X, Y)
    assert list(fitted.weights_) == ["w"]
    assert_allclose(fitted.weights_["w"], start - 0.1 * w.grad.numpy())
    assert fitted.predict(X).shape == (20, 2)


def test_alone_and_as_a_model():
    loss, labels = OnnxLoss(CROSS_ENTROPY), X.argmin(1)
    expected = (softmax(X, axis=1) - np.eye(3)[labels]) / 20
    assert_allclose(loss(X, labels)[1].numpy(), expected)
    assert_allclose(
        run(loss.to_onnx(float), {"prediction": X, "target": labels})["gradient"], expected
    )
    flat = OnnxLoss(squared("[N]")).to_onnx(float)
    assert_allclose(run(flat, {"prediction": Y, "target": 0 * Y})["gradient"], Y / 10)


def test_its_file_may_go_away(tmp_path):
    onnx.save(squared("[N]"), path := tmp_path / "loss.onnx")
    regressor = OnnxRegressor(MLP((), standardize=False), loss=OnnxLoss(path), **SGD).partial_fit(
        X, Y
    )
    path.unlink()
    regressor = pickle.loads(pickle.dumps(regressor)).partial_fit(X, Y).partial_fit(X, Y)
    assert_allclose(
        regressor.predict(X), OnnxRegressor(MLP((), standardize=False), **SGD).fit(X, Y).predict(X)
    )
    with pytest.raises(FileNotFoundError):
        OnnxRegressor(loss=OnnxLoss(path)).fit(X, Y)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (None, "two inputs"),
        (parse("g (double[N] p) => (double[N] l) { l = Abs(p) }"), "two inputs"),
        (squared("[N]"), "shape"),
        (squared("[N,2]"), "shape"),
        (parse("g (double[N,K] p, double[N,K] t) => (bool[N,K] l) { l = Less(p, t) }"), "float"),
        (CROSS_ENTROPY, "loss for classes"),
    ],
)
def test_refusals(loss, message):
    with pytest.raises(ValueError, match=message):
        OnnxRegressor(loss=OnnxLoss(loss)).fit(X, X)


def test_kl_divergence_does_not_repeat_a_softmax():
    curves = [
        OnnxRegressor(model, loss="kl_divergence", **SGD).fit(X, softmax(X, axis=1)).loss_curve_
        for model in (
            parse(
                f"g (double[N,3] x) => (double[N,3] y) {{ z = MatMul(x, w) y = {last}(z) }}",
                w=X[:3],
            )
            for last in ("Identity", "Softmax", "LogSoftmax")
        )
    ]
    assert_allclose(curves[1:], [curves[0]] * 2)
