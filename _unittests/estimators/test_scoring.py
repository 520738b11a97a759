"""``scoring`` is measured on the validation data, is shown, and drives early stopping."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.metrics import f1_score, make_scorer, roc_auc_score
from sklearn.model_selection import GridSearchCV

import onnxcustom as oc

from support import normal, resumable
from support.fitting import classifier
from support.listening import Listener
from support.twins import network

X = normal(90, 4)
NUMBERS = X @ normal(4, 3)
Y = np.array(["a", "b", "c"])[NUMBERS.argmax(1)]
TRAINING, VALIDATION = (X[:60], Y[:60]), {"X_val": X[60:], "y_val": Y[60:]}
QUICK = {"max_iter": 2, "tol": None, "random_state": 0, "learning_rate": 0.05}


def scores(learner):
    return [record["val_score"] for record in learner.history_]


def test_each_epoch_is_scored_and_training_is_the_same(capsys):
    listener = Listener()
    learner = classifier(network(), scoring="roc_auc_ovr", average="ema", verbose=1)
    learner.set_callbacks(listener).fit(*TRAINING, **VALIDATION)
    for epochs, found in enumerate([learner.start_["val_score"], *scores(learner)]):
        plain = classifier(network(), average="ema", max_iter=epochs).fit(*TRAINING)
        expected = roc_auc_score(Y[60:], plain.predict_proba(X[60:]), multi_class="ovr")
        assert found == pytest.approx(expected)
    assert listener.epochs == learner.history_ and learner.best_epoch_ is None
    assert f"val_score={found:.4g}" in capsys.readouterr().err


@pytest.mark.parametrize("optimizer", ["sgd", "lbfgs"])
def test_the_score_stops_training_and_picks_the_epoch(optimizer):
    def peaks_early(estimator, X, y):  # while the validation loss goes on falling
        seen.append(estimator.weights_)
        return -abs(len(seen) - 3)

    seen, params = [], {"early_stopping": True, "n_iter_no_change": 1, "tol": 1e-4, "max_iter": 20}
    learner = classifier(network(), scoring=peaks_early, optimizer=optimizer, **params)
    learner.fit(*TRAINING, **VALIDATION)
    assert (learner.n_iter_, learner.best_epoch_) == (4, 2)
    np.testing.assert_equal(learner.weights_, seen[2])


@pytest.mark.parametrize(
    "form", [np.asarray, np.ndarray.tolist, pd.DataFrame, sparse.coo_matrix, lambda x: {"x": x}]
)
def test_rows_that_are_set_aside_reach_the_scorer_as_they_were_given(form):
    def scorer(estimator, x, y, sample_weight):
        rows = np.asarray(sample_weight, int) - 1
        assert len(rows) == 9 and (np.asarray(y) == Y[rows]).all()
        probabilities = estimator.predict_proba(x)
        np.testing.assert_allclose(probabilities, estimator.predict_proba(form(X[rows])))
        chosen = probabilities[np.arange(9), np.searchsorted(estimator.classes_, y)]
        return np.average(np.log(chosen), weights=sample_weight)

    learner = classifier(network(), scoring=scorer, early_stopping=True, max_iter=1)
    labels = pd.Series(Y, index=np.arange(90)[::-1])
    (record,) = learner.fit(form(X), labels, np.arange(1, 91)).history_
    assert record["val_score"] == pytest.approx(-record["val_loss"], rel=1e-4)


@pytest.mark.parametrize(
    ("make", "y"),
    [
        (lambda: oc.OnnxRegressor(scoring="r2", **QUICK), NUMBERS),
        (lambda: oc.OnnxLearner(scoring=oc.OnnxLearner.score, **QUICK), NUMBERS),
        (lambda: oc.OnnxEmbedder(scoring=oc.OnnxEmbedder.score, **QUICK), Y),
        (
            lambda: oc.DistilledClassifier(
                oc.OnnxClassifier(scoring="accuracy", **QUICK), network()
            ),
            NUMBERS.argmax(1),
        ),
    ],
)
def test_every_kind_of_estimator(make, y):
    learner = pickle.loads(pickle.dumps(make().fit(X[:60], y[:60], X_val=X[60:], y_val=y[60:])))
    assert scores(learner)[-1] == pytest.approx(learner.score(X[60:], y[60:]))


def test_it_resumes_and_is_searched(tmp_path):
    params = resumable.EVERYTHING | {"scoring": make_scorer(f1_score, average="macro")}
    resumable.learner(tmp_path, max_iter=2, **params).fit(X, Y)
    resumed, whole = (resumable.learner(path, **params).fit(X, Y) for path in (tmp_path, None))
    resumable.assert_same(resumed, whole)
    assert resumed.start_ == whole.start_
    assert resumed.best_epoch_ == whole.best_epoch_ == 1 + np.argmax(scores(whole))
    learner = classifier(oc.MLP(()), early_stopping=True, max_iter=1)
    search = GridSearchCV(learner, {"scoring": ["neg_log_loss"]}, cv=2).fit(X, Y)
    assert scores(search.best_estimator_)[0] < 0


@pytest.mark.parametrize(
    ("scoring", "data", "message"),
    [
        ("acuracy", VALIDATION, "not known.*'accuracy'"),
        (["accuracy"], VALIDATION, "one scorer"),
        (f1_score, VALIDATION, r"make_scorer\(f1_score\)"),
        (lambda *_: {"a": 1}, VALIDATION, "one number"),
        (lambda *_: np.nan, VALIDATION, "NaN"),
        ("accuracy", {"X_val": [TRAINING]}, "all the rows at once"),
    ],
)
def test_mistakes_are_named(scoring, data, message):
    learner = classifier(network(), scoring=scoring, early_stopping=True)
    with pytest.raises(ValueError, match=message):
        learner.fit(*TRAINING, **data)
    assert not hasattr(learner, "weights_")


def test_it_needs_validation_data_and_predictions():
    learner = classifier(scoring="accuracy", model=None)
    for method in (learner.fit, learner.partial_fit):
        with pytest.raises(ValueError, match="X_val"):
            method(X, Y)
    with pytest.raises(ValueError, match=r"OnnxEmbedder\.score"):
        oc.OnnxEmbedder(scoring="accuracy", early_stopping=True).fit(X, Y)


def test_a_score_that_too_few_rows_leave_nothing_to_measure_on_is_refused():
    with pytest.raises(ValueError, match=r"scoring='accuracy' .* pass X_val"):
        oc.OnnxClassifier(scoring="accuracy").fit(X[:60], Y[:60])
