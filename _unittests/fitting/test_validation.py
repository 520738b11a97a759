"""Validation rows go through a frozen trunk once."""

import numpy as np
import pytest
from sklearn.metrics import log_loss

from onnxcustom.compiler import trunk

from support import normal, parse
from support.fitting import classifier, close, labels

MODEL = parse(
    """g (float[N,6] x) => (float[N,3] y) {
        h = MatMul(x, a) d = Dropout(h) t = Tanh(d) y = MatMul(t, b) }""",
    a=normal(6, 4),
    b=normal(4, 3),
)
X, Y, Y_VAL = normal(10, 6), labels(10), labels(50)


@pytest.mark.parametrize(("cache", "passes"), [(1 << 20, 1), (0, 5)])
def test_the_trunk_is_kept_within_its_bound(monkeypatch, cache, passes):
    seen, evaluate = [], trunk.Evaluator.concatenated

    def counted(self, rows, *arguments):
        seen.append(len(rows))
        return evaluate(self, rows, *arguments)

    monkeypatch.setattr(trunk.Evaluator, "concatenated", counted)
    monkeypatch.setattr(trunk, "MAX_CACHE", cache)
    X_val = normal(50, 6)
    fitted = classifier(MODEL, frozen="a", max_iter=5).fit(X, Y, X_val=X_val, y_val=Y_VAL)
    assert seen.count(50) == passes
    close(fitted.history_[-1]["val_loss"], log_loss(Y_VAL, fitted.predict_proba(X_val)))


def test_the_guard_sees_every_row_behind_a_trunk_that_is_too_large_to_keep(monkeypatch):
    monkeypatch.setattr(trunk, "MAX_CACHE", 0)
    learner, X_val = classifier(MODEL, frozen="a", early_stopping="guard"), normal(50, 6)
    learner.set_params(max_iter=1).fit(X, Y, X_val=X_val, y_val=Y_VAL)
    last = classifier(MODEL, frozen="a", max_iter=1).fit(X, Y)
    close(learner.history_[-1]["val_loss"], log_loss(Y_VAL, last.predict_proba(X_val)))


def test_validation_rows_that_change_between_calls_are_judged_anew():
    learner, X_val = classifier(MODEL, frozen="a", warm_start=True), normal(50, 6)
    for _ in range(2):
        np.negative(X_val, out=X_val)
        learner.fit(X, Y, X_val=X_val, y_val=Y_VAL)
        close(learner.history_[-1]["val_loss"], log_loss(Y_VAL, learner.predict_proba(X_val)))
