"""scikit-learn's callbacks, the history and the log."""

import json
import logging
import pickle
import re

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.base import clone
from sklearn.callback import ProgressBar, ScoringMonitor
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from onnxcustom import MLP, OnnxClassifier
from onnxcustom.fitting.monitor import Monitor
from onnxcustom.training import EMA, Step

from support import normal
from support.listening import Listener

X = normal(70, 4, dtype=float)
Y = X[:, :3].argmax(1)
IS_1_9 = sklearn.__version__.startswith("1.9.")
both_ways = pytest.mark.parametrize("optimizer", ["adam", "lbfgs"])


def learner(**params):
    defaults = {"max_iter": 3, "tol": None, "batch_size": 16, "random_state": 0}
    defaults["learning_rate"] = 1e-3
    return OnnxClassifier(MLP((5,), standardize=False), **defaults | params)


def monitor_of(scoring):
    return ScoringMonitor(**{"scoring" if IS_1_9 else "scoring_train": scoring})


def scores_of(monitor):
    logs = monitor.get_logs()
    return logs.data_as_pandas if IS_1_9 else logs.train_scores_as_pandas


@both_ways
def test_the_tasks_and_their_records(optimizer):
    listener = Listener()
    fitted = learner(optimizer=optimizer).set_callbacks(listener).fit(X, Y)
    epochs = ["begin epoch", "end epoch"] * 3
    assert listener.calls == ["setup", "begin fit", *epochs, "end fit", "teardown"]
    assert listener.epochs == fitted.history_
    assert listener.steps == []


def test_partial_fit_is_a_task_with_one_epoch():
    listener = Listener(per_step=True)
    learner().set_callbacks(listener).partial_fit(X, Y).partial_fit(X[:20], Y[:20])
    assert listener.calls.count("end partial_fit") == 2
    assert [record["epoch"] for record in listener.epochs] == [1, 2]
    assert [record["step"] for record in listener.steps] == [*range(1, 8)]


@pytest.mark.parametrize("params", [{}, {"average": EMA(0.5)}, {"optimizer": "lbfgs"}])
def test_scoring_monitor_sees_each_epoch_as_a_finished_fit(params):
    monitor, weights = monitor_of("neg_log_loss"), np.arange(70) % 3
    learner(**params).set_callbacks(monitor, Listener(per_step=True)).fit(X, Y, weights)
    fits = [learner(max_iter=n, **params).fit(X, Y, weights) for n in (3, 1, 2, 3)]
    expected = [-log_loss(Y, fit.predict_proba(X), sample_weight=weights) for fit in fits]
    log = scores_of(monitor)
    assert log["task_name"].tolist() == ["fit", "epoch", "epoch", "epoch"]
    np.testing.assert_allclose(log["neg_log_loss"], expected)


def test_metadata_routing_does_not_mind_a_callback_that_wants_no_weights():
    with sklearn.config_context(enable_metadata_routing=True):
        assert learner().set_callbacks(Listener()).fit(X, Y, np.arange(70)).n_iter_ == 3


@pytest.mark.skipif(IS_1_9, reason="callbacks are routed from 1.10 on, which .ci/newest runs")
def test_validation_data_is_routed_to_a_monitor():
    with sklearn.config_context(enable_metadata_routing=True):
        monitor = ScoringMonitor(scoring_val="neg_log_loss")
        monitor.set_on_fit_task_end_request(X_val=True, y_val=True)
        fitted = learner().set_callbacks(monitor).fit(X[:50], Y[:50], X_val=X[50:], y_val=Y[50:])
    found = monitor.get_logs().val_scores_as_pandas["neg_log_loss"][1:]
    np.testing.assert_allclose(-found, [record["val_loss"] for record in fitted.history_])


def test_the_fitted_estimator_is_a_copy_to_do_anything_with():
    class Meddler(Listener):
        def on_fit_task_end(self, estimator, context, *, fitted_estimator):
            self.epochs.append(pickle.loads(pickle.dumps(fitted_estimator.set_callbacks())))
            fitted_estimator.partial_fit(-X, Y)

    meddler = Meddler()
    fitted = learner().set_callbacks(meddler).fit(X, Y)
    np.testing.assert_equal(fitted.weights_, learner().fit(X, Y).weights_)
    assert [copy.n_iter_ for copy in meddler.epochs] == [1, 2, 3, 3]
    assert fitted.n_iter_ == 3


def test_steps_add_up_to_their_epoch():
    listener = Listener(per_step=True)
    fitted = learner(learning_rate=Step(0.1, 4, 0.5)).set_callbacks(listener).fit(X, Y)
    steps = pd.DataFrame(listener.steps)
    assert steps["step"].tolist() == [*range(1, 16)]
    np.testing.assert_allclose(steps["learning_rate"], 0.1 * 0.5 ** (np.arange(15) // 4))
    means = np.average(steps["loss"].to_numpy().reshape(3, 5), 1, [16, 16, 16, 16, 6])
    np.testing.assert_allclose(means, fitted.loss_curve_)
    np.testing.assert_equal(fitted.weights_, clone(fitted).set_callbacks().fit(X, Y).weights_)


@both_ways
@pytest.mark.filterwarnings("error")
def test_a_callback_stops_training_after_an_epoch(optimizer):
    other = Listener()
    stopped = learner(optimizer=optimizer, max_iter=9, tol=0)
    stopped.set_callbacks(Listener(stop_epoch=3), other).fit(X, Y)
    np.testing.assert_equal(stopped.weights_, learner(optimizer=optimizer).fit(X, Y).weights_)
    assert len(other.epochs) == stopped.n_iter_ == 3


def test_a_callback_stops_training_after_a_step():
    listener = Listener(stop_step=2)
    stopped = learner(shuffle=False).set_callbacks(listener).fit(X, Y)
    expected = learner(shuffle=False, max_iter=1).fit(X[:32], Y[:32])
    np.testing.assert_equal(stopped.weights_, expected.weights_)
    assert stopped.loss_curve_ == pytest.approx(expected.loss_curve_)
    assert listener.calls[-3:] == ["end epoch", "end fit", "teardown"]


@both_ways
def test_an_error_in_a_callback_tears_down_and_undoes_the_fit(optimizer):
    fitted, listener = learner(optimizer=optimizer).fit(X, Y), Listener(2, error=KeyError)
    before = fitted.weights_
    with pytest.raises(KeyError):
        fitted.set_callbacks(listener).fit(-X, Y)
    assert listener.calls[-1] == "teardown"
    np.testing.assert_equal(fitted.weights_, before)


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_in_a_pipeline_in_a_search(n_jobs, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    monitor = monitor_of("accuracy")
    pipeline = make_pipeline(StandardScaler(), learner().set_callbacks(monitor))
    search = GridSearchCV(pipeline, {"onnxclassifier__max_iter": [1, 2]}, cv=2, n_jobs=n_jobs)
    search.set_callbacks(ProgressBar(max_propagation_depth=None)).fit(X, Y)
    log = scores_of(monitor)
    assert (log["task_name"] == "epoch").sum() == 2 * (1 + 2) + search.best_estimator_[-1].n_iter_
    assert len(re.findall(r"OnnxClassifier - fit .*100%", capsys.readouterr().out)) == 5


def test_progress_bar_alone(capsys):
    learner().set_callbacks(ProgressBar()).fit(X, Y)
    assert re.search(r"OnnxClassifier - fit .*100%", capsys.readouterr().out)


def test_nothing_is_made_that_no_callback_asks_for(monkeypatch):
    monkeypatch.setattr(Monitor, "snapshot", None)
    assert learner().set_callbacks(Listener()).fit(X, Y).n_iter_ == 3
    monkeypatch.setattr(OnnxClassifier, "_init_callback_context", None)
    assert learner().fit(X, Y).partial_fit(X, Y).n_iter_ == 4


def test_history_is_plain_data():
    fitted = learner().fit(X[:50], Y[:50], X_val=X[50:], y_val=Y[50:])
    history = pd.DataFrame(json.loads(json.dumps(fitted.history_)))
    assert list(history) == ["epoch", "loss", "learning_rate", "step_time", "val_loss"]
    assert history["val_loss"].iloc[-1] == pytest.approx(
        log_loss(Y[50:], fitted.predict_proba(X[50:]))
    )
    assert (history["step_time"] > 0).all()


def test_messages_go_through_logging(tmp_path, caplog, capfd):
    learner(checkpoint=tmp_path, max_iter=2).fit(X, Y)
    with caplog.at_level(logging.DEBUG, "onnxcustom"):
        learner(checkpoint=tmp_path).fit(X, Y)
    starts = ["resuming from epoch 2", "epoch ended", "saved epoch 3", "OnnxClassifier ended"]
    for message, start in zip(caplog.messages, starts, strict=True):
        assert message.startswith(start)
    assert capfd.readouterr() == ("", "")
