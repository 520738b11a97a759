"""Soft labels train as each row would if it were repeated for every class, with that weight."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

from onnxcustom import MLP, OnnxClassifier
from onnxcustom.training import LogLoss

from support import normal

X = normal(12, 3)


def classifier(**changes):
    settings = {"max_iter": 5, "tol": None, "learning_rate": 0.1, "random_state": 0}
    return OnnxClassifier(MLP(()), **settings | changes)


def shares(count):
    return softmax(normal(len(X), count, seed=1), axis=1)


@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_soft_labels_are_weighted_labels(count, smoothing):
    y, loss = shares(count), LogLoss(label_smoothing=smoothing)
    ours = classifier(loss=loss).fit(X, y)
    repeated = X.repeat(count, axis=0), np.tile(np.arange(count), len(X)), y.ravel()
    theirs = classifier(loss=loss).fit(*repeated)
    assert_allclose(ours.loss_curve_, theirs.loss_curve_, rtol=1e-5)
    assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-5)
    assert ours.score(X, y) == theirs.score(X, y.argmax(axis=1))


def test_a_frame_names_the_classes_in_any_order():
    y = shares(3)
    named = classifier().fit(X, pd.DataFrame(y[:, [2, 0, 1]], columns=["c", "a", "b"]))
    assert named.classes_.tolist() == ["a", "b", "c"]
    assert_allclose(named.predict_proba(X), classifier().fit(X, y).predict_proba(X), atol=1e-6)


def test_certain_rows_and_plain_labels_may_follow():
    labels = np.arange(len(X)) % 3
    ours, theirs = (classifier().fit(X, shares(3), X_val=X, y_val=labels) for _ in range(2))
    ours.partial_fit(X, np.eye(3)[labels])
    assert_allclose(ours.predict_proba(X), theirs.partial_fit(X, labels).predict_proba(X), 1e-5)


@pytest.mark.parametrize(
    ("changes", "arguments", "message"),
    [
        ({}, {"y": 0.5 * shares(3)}, "row 0 is not the probabilities"),
        ({}, {"y": shares(3), "classes": ["b", "a", "c"]}, "not in sorted order"),
        ({"loss": "hinge"}, {"y": shares(3)}, "Soft labels take the log loss"),
        ({"class_weight": "balanced"}, {"y": shares(3)}, "with soft labels"),
    ],
)
def test_what_is_open_is_refused(changes, arguments, message):
    with pytest.raises(ValueError, match=message):
        classifier(**changes).fit(X, **arguments)
