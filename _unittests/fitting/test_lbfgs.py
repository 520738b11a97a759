"""L-BFGS, against scikit-learn's exact solvers."""

import pickle
from functools import partial

import numpy as np
import pytest
from scipy import sparse
from sklearn.datasets import load_breast_cancer, load_iris
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LinearRegression, LogisticRegression, PoissonRegressor, Ridge
from sklearn.metrics import log_loss
from sklearn.preprocessing import scale

from onnxcustom import MLP, OnnxClassifier, OnnxLearner, OnnxRegressor, op
from onnxcustom.compiler import evaluator
from onnxcustom.exceptions import ConvergenceError
from onnxcustom.training import L2, CosineDecay, OnnxLoss, SquaredError

from support import normal, parse, run
from support.listening import Listener

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
X = normal(90, 4, dtype=float)
Y = X @ [1, -2, 3, 0] + 1 + 0.3 * normal(90, dtype=float)
WEIGHTS = np.arange(90) // 30  # whole chunks weigh nothing


raw = partial(MLP, standardize=False)


def regressor(model=None, **params):
    return OnnxRegressor(model or raw(()), **{"optimizer": "lbfgs", "random_state": 0} | params)


@pytest.mark.parametrize("load", [load_iris, load_breast_cancer])
@pytest.mark.parametrize("tol", [1e-4, None])
@pytest.mark.parametrize("weighted", [False, True])
def test_logistic_regression(load, tol, weighted):
    X, y = load(return_X_y=True)
    X, weights = scale(X), np.arange(len(y)) % 3 if weighted else np.ones(len(y))
    exact = LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(X, y, weights)
    penalty = L2(1 / weights.sum())
    ours = OnnxClassifier(raw(()), optimizer="lbfgs", penalty=penalty, tol=tol, random_state=0)
    ours.fit(X, y, weights if weighted else None)
    np.testing.assert_allclose(ours.predict_proba(X), exact.predict_proba(X), atol=1e-4)
    objective = log_loss(y, exact.predict_proba(X), sample_weight=weights)
    objective += penalty.alpha / 2 * np.sum(exact.coef_**2)
    assert ours.loss_curve_[-1] == pytest.approx(objective, abs=1e-6)
    assert (np.diff(ours.loss_curve_) <= 0).all()


@pytest.mark.parametrize("form", [np.asarray, np.float32, sparse.csr_array])
def test_ridge_in_small_chunks(form, monkeypatch):
    monkeypatch.setattr(evaluator, "CHUNK_ELEMENTS", 28)
    ours = regressor(penalty=L2(0.1)).fit(form(X), Y, WEIGHTS)
    exact = Ridge(0.05 * WEIGHTS.sum()).fit(X, Y, WEIGHTS)
    np.testing.assert_allclose(ours.predict(X), exact.predict(X), atol=2e-3)


def test_each_of_several_losses_has_its_own_total_weight(monkeypatch):
    monkeypatch.setattr(evaluator, "CHUNK_ELEMENTS", 100)
    model = parse(
        """g (double[N,4] X) => (double[N,1] size, double[N,2,3] tags) {
            size = MatMul(X, a) z = MatMul(X, b) tags = Reshape(z, shape) }""",
        a=np.zeros((4, 1)), b=np.zeros((4, 6)), shape=[-1, 2, 3],
    )  # fmt: skip
    tags = np.random.default_rng(0).integers(3, size=(90, 2))
    tags[:50, 0] = -100
    loss = {"size": ("squared_error", 0.5), "tags": "log_loss"}
    ours = OnnxLearner(model, loss=loss, optimizer="lbfgs").fit(X, {"size": Y, "tags": tags})
    size = np.mean((LinearRegression(fit_intercept=False).fit(X, Y).predict(X) - Y) ** 2)
    tagged = 0
    for x, y in ((X[50:], tags[50:, 0]), (X, tags[:, 1])):
        exact = LogisticRegression(C=np.inf, fit_intercept=False, tol=1e-10).fit(x, y)
        tagged += log_loss(y, exact.predict_proba(x), normalize=False) / 130
    found = [ours.history_[-1][name] for name in ("loss", "loss_size", "loss_tags")]
    np.testing.assert_allclose(found, [size / 2 + tagged, size, tagged], 1e-6)


def test_it_steps_back_from_an_overflow():
    x = normal(90, 1, dtype=float) * 1000
    y = np.random.default_rng(0).poisson(np.exp(1 + x[:, 0] / 2000))
    text = "g (double[N,1] X) => (double[N,1] y) { z = Gemm(X, w, b) y = Exp(z) }"
    ours = regressor(parse(text, w=[[0.0]], b=[0.0]), loss="poisson").fit(x, y)
    exact = PoissonRegressor(alpha=0, tol=1e-10).fit(x / 1000, y)
    np.testing.assert_allclose(ours.predict(x), exact.predict(x / 1000), 1e-4)


def test_a_frozen_trunk_is_left_alone():
    ours = regressor(raw((3,), "tanh"), frozen="layer0.*", tol=None).fit(X, Y)
    start = regressor(raw((3,), "tanh"), optimizer="sgd", learning_rate=0, tol=None, max_iter=1)
    first = start.fit(X, Y).weights_
    hidden = np.tanh(X @ first["layer0.weight"] + first["layer0.bias"])
    expected = LinearRegression().fit(hidden, Y).predict(hidden)
    np.testing.assert_allclose(run(ours.to_onnx(), {"X": X})["prediction"][:, 0], expected, 1e-5)


def test_a_loss_of_the_whole_batch_is_taken_on_batches():
    loss = parse(
        """g (double[N,1] p, double[N,1] t) => (double loss) {
            e = Sub(p, t) m = ReduceMean <keepdims = 0> (e) loss = Abs(m) }"""
    )
    ours = regressor(loss=OnnxLoss(loss), batch_size=40, max_iter=1, tol=None).fit(X, Y)
    errors = np.split(ours.predict(X) - Y, [40, 80])
    assert ours.loss_curve_ == pytest.approx([sum(abs(e.sum()) for e in errors) / 90])


def test_max_iter_history_pickle_and_warm_start(capsys):
    with pytest.warns(ConvergenceWarning, match="max_iter=2"):
        first = regressor(max_iter=2, warm_start=True, verbose=1).fit(X, Y, X_val=-X, y_val=Y)
    assert "100%" in capsys.readouterr().err
    assert [record["epoch"] for record in first.history_] == [1, 2]
    assert first.loss_curve_[-1] == pytest.approx(np.mean((first.predict(X) - Y) ** 2))
    assert first.history_[-1]["val_loss"] == pytest.approx(np.mean((first.predict(-X) - Y) ** 2))
    second = pickle.loads(pickle.dumps(first)).set_params(max_iter=50).fit(X, Y)
    assert second.history_[:2] == first.history_
    assert second.loss_curve_[2] < second.loss_curve_[1]
    np.testing.assert_allclose(second.predict(X), LinearRegression().fit(X, Y).predict(X), 1e-5)


def test_it_takes_over_from_adam_and_hands_back():
    ours = regressor(optimizer="adam", average="ema", max_iter=2, tol=None, warm_start=True)
    ours.fit(X, Y).set_params(optimizer="lbfgs", average=None, max_iter=50).fit(X, Y)
    best = LinearRegression().fit(X, Y).predict(X)
    np.testing.assert_allclose(ours.predict(X), best, 1e-5)
    ours.set_params(optimizer="sgd", learning_rate=1e-3).partial_fit(X, Y)
    np.testing.assert_allclose(ours.predict(X), best, 1e-5)


def test_early_stopping_restores_the_best_weights():
    ours = regressor(raw((20,)), early_stopping=True, n_iter_no_change=3)
    ours.fit(X[:20], Y[:20], X_val=X[20:], y_val=Y[20:])
    losses = [record["val_loss"] for record in ours.history_]
    assert np.mean((ours.predict(X[20:]) - Y[20:]) ** 2) == pytest.approx(min(losses))
    assert min(losses) < losses[-1]


def test_ctrl_c_keeps_the_last_iteration():
    with pytest.warns(UserWarning, match="interrupted"):
        ours = regressor().set_callbacks(Listener(2, error=KeyboardInterrupt)).fit(X, Y)
    np.testing.assert_equal(ours.weights_, regressor(max_iter=2, tol=None).fit(X, Y).weights_)


def test_a_search_that_stalls_is_reported():
    class Staircase(SquaredError):
        """Its gradient leads nowhere."""

        def loss(self, prediction, target):
            return super().loss(prediction, target) + 1000 * op.Ceil(abs(prediction))

    text = "g (double[N,4] X) => (double[N,1] y) { y = MatMul(X, w) }"
    with pytest.warns(ConvergenceWarning, match="no lower loss"):
        ours = regressor(parse(text, w=np.zeros((4, 1))), loss=Staircase()).fit(X, Y)
    assert not ours.weights_["w"].any()


def test_a_loss_that_is_not_finite_at_the_start():
    with pytest.raises(ConvergenceError, match="not finite at the first weights"):
        regressor().fit(X * 1e200, Y)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("penalty", "l1"),
        ("penalty", "elastic_net"),
        ("learning_rate", CosineDecay()),
        ("clip_norm", 1),
        ("precision", "mixed"),
        ("average", "ema"),
        ("accumulate", 2),
    ],
)
def test_settings_that_cannot_go_with_it(name, value):
    with pytest.raises(ValueError, match=f"optimizer='lbfgs' cannot be combined with {name}="):
        regressor(**{name: value}).fit(X, Y)


@pytest.mark.parametrize("method", ["partial_fit", "training_step"])
def test_it_has_no_step(method):
    with pytest.raises(ValueError, match=f"{method} cannot be combined with optimizer='lbfgs'"):
        getattr(regressor(), method)(X, Y)


def test_dropout_is_refused():
    text = "g (double[N,4] X) => (double[N,1] y) { d = Dropout(X, p, on) y = MatMul(d, w) }"
    with pytest.raises(ValueError, match="cannot be combined with Dropout"):
        regressor(parse(text, w=np.ones((4, 1)), p=0.5, on=True)).fit(X, Y)
