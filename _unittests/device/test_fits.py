"""Every part of a fit gives on a device what it does on the CPU."""

import pickle

import numpy as np
import pytest
from sklearn.base import clone

from onnxcustom import MLP, OnnxRegressor
from onnxcustom import training as t

from support import normal, parse
from support.devices import DEVICE, assert_alike, close, fit_on_both
from support.resumable import EVERYTHING, NOISY, X, Y, learner

X, Y = X[:40], Y[:40]  # the last batch is short
SETTINGS = {
    "sgd": {"optimizer": "sgd"},
    "momentum": {"optimizer": t.SGD(0.9)},
    "nesterov": {"optimizer": t.SGD(0.9, nesterov=True)},
    "adam": {"optimizer": "adam"},
    "adamw": {"optimizer": t.AdamW(weight_decay=0.3, exclude="*.bias")},
    "rmsprop": {"optimizer": "rmsprop"},
    "adagrad": {"optimizer": "adagrad"},
    "lbfgs": {"optimizer": "lbfgs", "batch_size": "auto"},
    "inverse": {"learning_rate": t.InverseScaling(0.05)},
    "optimal": {"learning_rate": t.Optimal(10.0)},
    "exponential": {"learning_rate": t.Exponential(0.05, 0.8)},
    "step": {"learning_rate": t.Step(0.05, 3, 0.5)},
    "warm cosine": {"learning_rate": t.Warmup(t.CosineDecay(0.05, 8), 3)},
    "plateau": {"learning_rate": t.ReduceOnPlateau(0.05, 0.5, patience=0, threshold=0.5)},
    "rates by pattern": {"learning_rate": {"layer0.*": 0.01, "*": t.Exponential(0.05, 0.8)}},
    "ema": {"average": t.EMA(0.7)},
    "swa": {"average": t.SWA(2)},
    "accumulation": {"accumulate": 2, "optimizer": t.SGD(0.9)},
    "clipping": {"clip_norm": 0.1, "optimizer": "sgd"},
    "penalty": {"penalty": t.ElasticNet(0.1)},
    "proximal": {"penalty": t.Proximal(1.0)},
    "class weights": {"class_weight": "balanced"},
    "dropout and statistics": {"model": NOISY},
    "recomputation": {"model": MLP((6,) * 4, dropout=0.2), "recompute": True},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_fit_equals_that_on_the_cpu(name, caplog):
    rate = {} if name == "lbfgs" else {"learning_rate": 0.05}
    found, expected = fit_on_both(learner(max_iter=3, **rate | SETTINGS[name]), X, Y)
    assert found.loss_curve_[-1] != found.loss_curve_[0]
    close(found.predict_proba(X), expected.predict_proba(X))
    # A copy waits for a sum of shapes, which is the host's work.
    assert name in ("lbfgs", "recomputation") or "left to the CPU" not in caplog.text


def test_mixed_precision_follows_full_precision():
    found = learner(precision="mixed", learning_rate=0.05, device=DEVICE).fit(X, Y)
    expected = learner(learning_rate=0.05).fit(X, Y)
    np.testing.assert_allclose(found.loss_curve_, expected.loss_curve_, atol=5e-3)


def test_float64_is_trained_in_float32_with_a_warning():
    with pytest.warns(UserWarning, match="trains it in float32"):
        found, _ = fit_on_both(learner(learning_rate=0.05), X.astype(float), Y)
    assert found.weights_["layer0.weight"].dtype == np.float64


@pytest.mark.parametrize(("first", "then"), [(DEVICE, DEVICE), (DEVICE, "cpu"), ("cpu", DEVICE)])
def test_a_checkpoint_resumes_on_either_device(tmp_path, first, then):
    settings = EVERYTHING | {"learning_rate": t.Exponential(0.05, 0.9)}
    learner(tmp_path, **settings, max_iter=2, device=first).fit(X, Y)
    resumed = learner(tmp_path, **settings, max_iter=4, device=then).fit(X, Y)
    assert_alike(resumed, learner(**settings, max_iter=4).fit(X, Y))


@pytest.mark.parametrize(("first", "then"), [(DEVICE, "cpu"), ("cpu", DEVICE)])
def test_a_pickle_trains_on_from_one_device_to_the_other(first, then):
    made = learner(model=NOISY, learning_rate=t.Exponential(0.05, 0.9), max_iter=2)
    expected = clone(made).fit(X, Y).partial_fit(X, Y)
    loaded = pickle.loads(pickle.dumps(made.set_params(device=first).fit(X, Y)))
    assert_alike(loaded.set_params(device=then).partial_fit(X, Y), expected)
    close(loaded.predict_proba(X), expected.predict_proba(X))


def test_prediction_sees_new_weights():
    found, expected = fit_on_both(learner(max_iter=1), X, Y)
    before = found.predict_proba(X)
    for fitted in (found, expected):
        fitted.set_weights({"layer1.weight": normal(5, 3)})
    close(found.predict_proba(X), expected.predict_proba(X))
    assert np.abs(found.predict_proba(X) - before).max() > 0.1


def test_a_weight_that_the_host_reads_is_never_stale_and_its_node_is_named(caplog):
    model = parse(
        """g (float[N,4] x) => (float[N] y) {
            [volume] d = Det(m)
            p = MatMul(x, w)
            y = Mul(p, d) }""",
        m=np.eye(2, dtype="f") + 0.1 * normal(2, 2),
        w=normal(4),
    )
    settings = {"optimizer": "sgd", "learning_rate": 0.02, "max_iter": 3, "random_state": 0}
    regressor = OnnxRegressor(model, trainable=["m", "w"], tol=None, batch_size=16, **settings)
    fit_on_both(regressor, X, X[:, 0])
    assert "has left to the CPU" in caplog.text and "Det ('volume" in caplog.text


def test_a_word_out_of_range_is_an_error_as_on_the_cpu():
    text = "g (int64[N] ids) => (float[N,2] y) { y = Gather(words, ids) }"
    regressor = OnnxRegressor(parse(text, words=normal(5, 2)), max_iter=1, device=DEVICE)
    with pytest.raises(ValueError, match="out of"):
        regressor.fit(np.array([0, 4, 5]), normal(3, 2))
