"""With no settings, a trained model does not come back worse, and noise does not undo a fit."""

import warnings

import numpy as np
import pytest
from scipy.stats import sem
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import onnxcustom as oc
from onnxcustom.fitting.guard import excess

from support import normal, run
from support.fitting import stored
from support.twins import assert_close, network

pytestmark = pytest.mark.filterwarnings("error")
X, MODEL = normal(1000, 4), network(scale=1)
NUMBERS = run(MODEL, {"x": X})["y"]


def test_the_noise_is_the_standard_error_of_the_paired_gaps():
    ours, best = normal(2, 16, dtype=float)
    found = excess(*(np.c_[losses, np.full(16, 3)] for losses in (ours, best)))
    assert found == pytest.approx((np.mean(ours - best), sem(ours - best)))


def test_training_that_harms_the_held_out_rows_is_undone():
    learner = oc.OnnxRegressor(MODEL, random_state=0)
    with pytest.warns(ConvergenceWarning, match="No epoch beat the starting weights"):
        learner.fit(X[:200], NUMBERS[:200] + 1, X_val=X[200:], y_val=NUMBERS[200:])
    assert_close(learner.weights_, stored(MODEL), atol=0)


@pytest.mark.parametrize("seed", range(3))
def test_noisy_targets_do_not_spoil_a_model_that_is_right(seed):
    noisy = NUMBERS[:300] + normal(300, 3, seed=seed + 1)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        learner = oc.OnnxRegressor(MODEL, random_state=seed).fit(X[:300], noisy)
    assert learner.score(X[300:], NUMBERS[300:]) > 0.97


def test_an_epoch_that_is_behind_by_noise_alone_is_kept():
    """One wild row of twenty makes the start look best, which plain early stopping believes."""
    y, y_val = NUMBERS[:300] + 0.5, NUMBERS[300:320] + 0.5
    y_val[0] -= 6
    arguments = {"X": X[:300], "y": y, "X_val": X[300:320], "y_val": y_val}
    guarded = oc.OnnxRegressor(MODEL, random_state=0).fit(**arguments)
    assert guarded.history_[-1]["val_loss"] > guarded.start_["val_loss"]
    assert guarded.score(X[400:], NUMBERS[400:] + 0.5) > 0.99


def test_rows_are_only_set_aside_where_there_is_something_to_lose_and_enough_to_tell():
    def is_guarded(model, rows):
        learner = oc.OnnxRegressor(model, random_state=0).fit(X[:rows], NUMBERS[:rows] + 0.5)
        return learner.settings_["early_stopping"] == "guard"

    assert is_guarded(MODEL, 100)
    assert not (is_guarded(MODEL, 99) or is_guarded(oc.Head(MODEL), 100) or is_guarded(None, 100))


def test_a_few_rows_that_a_line_can_separate_do_not_make_it_overconfident():
    x, y = load_digits(return_X_y=True)
    with warnings.catch_warnings(action="ignore"):
        model = LogisticRegression(max_iter=300).fit(x[::2], y[::2])
        learner = oc.from_sklearn(model, x[:9], random_state=0).fit(x[1:300:2], y[1:300:2])
    ours, before = (log_loss(y[301::2], m.predict_proba(x[301::2])) for m in (learner, model))
    assert ours < 1.5 * before


def test_a_warm_start_does_not_take_a_trained_model_for_a_new_one():
    x, y = load_digits(return_X_y=True)
    learner = oc.OnnxClassifier(oc.MLP((32,)), warm_start=True, random_state=0).fit(x[::2], y[::2])
    before = learner.score(x[1::2], y[1::2])
    assert learner.fit(x[:10], y[:10]).score(x[1::2], y[1::2]) > before - 0.01


def test_scoring_does_not_stop_a_fit_on_three_rows():
    with pytest.raises(ValueError, match="pass X_val"):
        oc.OnnxRegressor(scoring="r2", random_state=0).fit(X[:30], NUMBERS[:30])
