"""Knowing where a fit starts: no epochs, the start as the best epoch, and the warnings."""

import pickle
import re
import warnings

import numpy as np
import pytest
import skl2onnx
from sklearn.datasets import load_breast_cancer
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import onnxcustom as oc
from onnxcustom import training as t

from support import normal, parse, resumable, run, watching
from support.fitting import classifier, regressor, stored
from support.twins import assert_close, network

pytestmark = pytest.mark.filterwarnings("error")
X, MODEL = normal(120, 4), network(scale=1)
NUMBERS = run(MODEL, {"x": X})["y"]
Y = NUMBERS.argmax(1)
VALIDATION = {"X_val": X[80:], "y_val": Y[80:]}


@pytest.fixture(scope="module")
def in_service():
    """A logistic regression on features that are not scaled, and new rows."""
    features, y = load_breast_cancer(return_X_y=True)
    old = LogisticRegression(solver="newton-cholesky").fit(features[::2], y[::2])
    return (
        skl2onnx.to_onnx(old, features[:1].astype("f")),
        np.delete(features, np.s_[::2], 0),
        np.delete(y, np.s_[::2]),
    )


@pytest.mark.parametrize("rows", [284, 200], ids=["two steps", "one step"])
def test_one_partial_fit_that_ruins_a_model_warns(in_service, rows):
    model, x, y = in_service
    x, y = x[:rows], y[:rows]
    learner = oc.OnnxClassifier(model, learning_rate=0.01, shuffle=False, max_iter=0).fit(x, y)
    before = log_loss(y, learner.predict_proba(x))
    assert learner.score(x, y) > 0.9
    with pytest.raises(ConvergenceWarning):  # as an error, it leaves the model as it was
        learner.partial_fit(x, y)
    assert learner.n_iter_ == 0
    with pytest.warns(ConvergenceWarning, match="worse.*learning_rate.*unscaled") as caught:
        learner.partial_fit(x, y)
    assert learner.score(x, y) < (0.6 if rows == 200 else 0.9) and caught[0].filename == __file__
    said = re.search(r"from (\S+) to (\S+)\. ", str(caught[0].message))
    assert float(said[1]) == pytest.approx(before, rel=0.01)
    oc.OnnxClassifier(model, learning_rate=1e-5).partial_fit(x, y)


@pytest.mark.parametrize(
    "params",
    [{}, {"accumulate": 2}, {"average": t.EMA(0.5)}, {"batch_size": 1}, {"precision": "mixed"}],
)
def test_the_warning_has_the_losses_and_measuring_them_changes_nothing(params, monkeypatch):
    params = {"optimizer": "adam", "learning_rate": 1.0, "batch_size": 40, "max_iter": 1} | params
    with (
        pytest.warns(ConvergenceWarning, match="a tenth of it.$") as caught,
        watching.sessions() as made,
    ):
        learner = regressor(MODEL, warm_start=True, **params).fit(X, NUMBERS + 0.1)
    loss = np.mean((learner.predict(X) - NUMBERS - 0.1) ** 2)
    said = re.search(r"from (\S+) to (\S+)\. ", str(caught[0].message))
    assert [float(said[1]), float(said[2])] == pytest.approx([0.01, loss], rel=0.02)
    assert len(made) == 1
    monkeypatch.setattr("onnxcustom.fitting.setback.SetbackCheck.result", lambda *_: None)
    unchecked = regressor(MODEL, warm_start=True, **params).fit(X, NUMBERS + 0.1)
    assert_close(*(m.fit(X, NUMBERS).raw_weights_ for m in (learner, unchecked)), atol=0)


def test_a_stream_and_a_later_call_warn_too():
    batches = [(X[i : i + 20], NUMBERS[i : i + 20] + 0.1) for i in range(0, 120, 20)]
    with pytest.warns(ConvergenceWarning, match="worse"):
        oc.OnnxRegressor(MODEL, learning_rate=1.0).partial_fit(iter(batches))
    linear = oc.OnnxRegressor(oc.MLP(()), optimizer="sgd", learning_rate=0.1, random_state=0)
    for _ in range(20):
        linear.partial_fit(X, X[:, 0])
    with pytest.warns(ConvergenceWarning, match="worse.*as large as"):
        linear.partial_fit(X * 10, X[:, 1])


def test_a_model_that_recovers_and_is_ruined_again_warns_again(in_service):
    model, x, y = in_service
    learner = oc.OnnxClassifier(model, learning_rate=0.01, shuffle=False, max_iter=0).fit(x, y)
    rises = []
    for _ in range(8):
        before = log_loss(y, learner.predict_proba(x))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            rise = log_loss(y, learner.partial_fit(x, y).predict_proba(x)) / before
        assert bool(caught) == (rise > 2) or 1 < rise <= 2
        rises.append(rise)
    assert sum(rise > 2 for rise in rises) > 2


def test_a_warning_points_at_the_call_from_any_estimator():
    distilled = oc.DistilledClassifier(classifier(MODEL, learning_rate=9, max_iter=1), MODEL)
    with pytest.warns(ConvergenceWarning, match="worse") as caught:
        distilled.fit(X, Y)
    assert caught[0].filename == __file__


def test_a_score_that_stays_level_while_the_loss_falls_does_not_blame_a_high_rate():
    learner = classifier(MODEL, early_stopping=True, scoring="accuracy", learning_rate=1e-3)
    with pytest.warns(ConvergenceWarning, match="No epoch beat.*val_loss did fall"):
        learner.fit(X, Y, X_val=X, y_val=Y)


def test_convolutions_without_normalisation_are_pointed_out():
    text = "g (float[N,1,4] x) => (float[N,1,2] y) { y = Conv(x, w) }"
    model, x = parse(text, w=normal(1, 1, 3)), X[:, None]
    with pytest.warns(ConvergenceWarning, match="relative_steps=True"):
        oc.OnnxRegressor(model, learning_rate=2).partial_fit(x, run(model, {"x": x})["y"] + 0.1)


@pytest.mark.parametrize("size", [1, 8, 32])
def test_batch_noise_and_dropout_raise_no_alarm(size):
    x, y = resumable.X, resumable.Y
    learner = resumable.learner(model=resumable.NOISY, learning_rate=0.03, max_iter=30).fit(x, y)
    model = learner.to_onnx() if size == 1 else None
    learner.set_params(learning_rate=1e-3, batch_size=size)
    if model is not None:  # one row has no batch statistics
        learner = oc.OnnxClassifier(model, batch_size=size).partial_fit(x, y)
    rng = np.random.default_rng(0)
    for count in [size, 2 * size] * 30:
        rows = rng.permutation(70)[:count]
        learner.set_weights(learner.weights_).partial_fit(x[rows], y[rows])


def test_neither_a_penalty_nor_an_exact_fit_raises_an_alarm():
    fitted = regressor(MODEL, penalty=t.L2(1.0), max_iter=3).fit(X, NUMBERS)
    assert fitted.score(X, NUMBERS) < 0.5
    oc.OnnxRegressor(MODEL, random_state=0).partial_fit(X, NUMBERS + 1e-4)


@pytest.mark.parametrize("params", [{}, {"average": "ema"}, {"scoring": "accuracy"}])
def test_the_starting_weights_compete(params, tmp_path):
    params = params | {"early_stopping": True, "max_iter": 3, "checkpoint": tmp_path}
    wrong = X[:80], (Y[:80] + 1) % 3
    with pytest.warns(ConvergenceWarning, match="No epoch beat the starting weights"):
        classifier(MODEL, **params | {"max_iter": 1}).fit(*wrong, **VALIDATION)
        learner = classifier(MODEL, **params).fit(*wrong, **VALIDATION)
    loaded = oc.OnnxClassifier().load_checkpoint(tmp_path)
    for found in (learner, pickle.loads(pickle.dumps(learner)), loaded):
        assert_close(found.weights_, stored(MODEL), atol=0)
        assert (found.n_iter_, found.best_epoch_, found.start_["epoch"]) == (3, 0, 0)
        expected = log_loss(Y[80:], found.predict_proba(X[80:]))
        assert found.start_["val_loss"] == pytest.approx(expected, rel=1e-4)


def test_a_warm_start_competes_and_a_new_mlp_does_not():
    learner = classifier(oc.MLP((4,)), early_stopping=True, warm_start=True, learning_rate=0.01)
    assert learner.fit(X[:80], (Y[:80] + 1) % 3, **VALIDATION).best_epoch_ > 0
    good = learner.set_params(learning_rate=0.1).fit(X[:80], Y[:80], **VALIDATION).weights_
    with pytest.warns(ConvergenceWarning, match="No epoch beat"):
        learner.fit(X[:80], (Y[:80] + 1) % 3, **VALIDATION)
    assert learner.best_epoch_ == 4
    assert_close(learner.weights_, good, atol=0)


def test_the_start_competes_under_lbfgs_and_on_batches_that_come_once():
    wrong, stopping = (X[:80], (Y[:80] + 1) % 3), {"early_stopping": True, "max_iter": 1}
    for optimizer, validation in (("lbfgs", VALIDATION), ("sgd", {"X_val": iter([(X, Y)])})):
        with pytest.warns(ConvergenceWarning, match="No epoch beat"):
            learner = classifier(MODEL, optimizer=optimizer, **stopping).fit(*wrong, **validation)
        assert_close(learner.weights_, stored(MODEL), atol=0)


@pytest.mark.parametrize(
    ("rate", "message"),
    [
        (t.CosineDecay(), r"learning_rate=CosineDecay\(\) reached zero after 1,000 updates"),
        ({"w*": 1e-3, "*": t.Warmup(t.CosineDecay(steps=7), 0.1)}, r"\['\*'\].* after 115 upd"),
    ],
)
def test_a_schedule_that_ends_early_warns(rate, message):
    with pytest.warns(ConvergenceWarning, match=f"{message}.*steps='auto'"):
        classifier(MODEL, learning_rate=rate, batch_size=1, max_iter=9).fit(X, Y)


@pytest.mark.parametrize("rate", [0, t.CosineDecay(0, 2), t.CosineDecay(0.01, 60)])
def test_one_that_ends_with_the_fit_or_never_began_does_not(rate):
    classifier(MODEL, learning_rate=rate).fit(X, Y)


@pytest.mark.parametrize(
    ("learner", "y"),
    [
        (oc.OnnxClassifier(MODEL, max_iter=0, early_stopping=True, average="ema"), Y),
        (oc.OnnxClassifier(oc.LoRA(MODEL, 2), max_iter=0, learning_rate=t.Warmup(0.1, 0.5)), Y),
        (oc.OnnxLearner(MODEL, max_iter=0), NUMBERS),
        (oc.OnnxEmbedder(MODEL, max_iter=0), Y),
        (oc.OnnxEmbedder(MODEL, max_iter=0), None),
        (oc.DistilledClassifier(oc.OnnxClassifier(MODEL, max_iter=0), network()), None),
        (oc.DistilledRegressor(oc.OnnxRegressor(MODEL, max_iter=0), network()), NUMBERS),
    ],
)
def test_no_epochs_leave_any_estimator_fitted_with_the_weights_as_they_are(learner, y):
    fitted = pickle.loads(pickle.dumps(learner.fit(X, y)))
    assert fitted.n_iter_ == 0 and fitted.weights_
    np.testing.assert_allclose(run(fitted.to_onnx(), {"x": X})["y"], NUMBERS, atol=1e-6)
    assert np.isfinite(fitted.score(X, Y if y is None else y))


def test_no_epochs_on_batches_that_come_once():
    learner = oc.OnnxRegressor(MODEL, max_iter=0).fit(iter([(X, NUMBERS)]))
    assert learner.score(X, NUMBERS) == pytest.approx(1)
