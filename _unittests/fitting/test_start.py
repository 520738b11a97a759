"""Knowing where a fit starts: no epochs, the start as the best epoch, and the warnings."""

import pickle

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import log_loss

import onnxcustom as oc
from onnxcustom import training as t

from support import normal, parse, run
from support.fitting import classifier, regressor, stored
from support.twins import assert_close, network

pytestmark = pytest.mark.filterwarnings("error")
X, MODEL = normal(120, 4), network(scale=1)
NUMBERS = run(MODEL, {"x": X})["y"]
Y = NUMBERS.argmax(1)
VALIDATION = {"X_val": X[80:], "y_val": Y[80:]}


def test_a_warning_points_at_the_call_from_any_estimator():
    student = classifier(MODEL, learning_rate=9, max_iter=1, early_stopping=True)
    distilled = oc.DistilledClassifier(student, MODEL)
    with pytest.warns(ConvergenceWarning, match="No epoch beat") as caught:
        distilled.fit(X, Y)
    assert caught[0].filename == __file__


def test_a_score_that_stays_level_while_the_loss_falls_does_not_blame_a_high_rate():
    learner = classifier(MODEL, early_stopping=True, scoring="accuracy", learning_rate=1e-3)
    with pytest.warns(ConvergenceWarning, match="No epoch beat.*val_loss did fall"):
        learner.fit(X, Y, X_val=X, y_val=Y)


def test_convolutions_without_normalisation_are_pointed_out():
    text = "g (float[N,1,4] x) => (float[N,1,2] y) { y = Conv(x, w) }"
    model, x = parse(text, w=normal(1, 1, 3)), X[:, None]
    learner, y = regressor(model, early_stopping=True), run(model, {"x": x})["y"]
    with pytest.warns(ConvergenceWarning, match="relative_steps=True"):
        learner.fit(x, y + 0.1, X_val=x, y_val=y)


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
        (
            t.CosineDecay(steps=1000),
            r"learning_rate=CosineDecay\(.*\) reached zero after 1,000 upd",
        ),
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
