import sys

import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import onnxcustom as oc
from onnxcustom import TrainingCurveDisplay
from onnxcustom.training import Exponential

from support import normal

X, Y, LABELS = normal(12, 3), normal(12), np.arange(12) % 2
QUICK = {"model": oc.MLP((), standardize=False), "max_iter": 3, "tol": None, "random_state": 0}


@pytest.fixture
def ax():
    return Figure().subplots()


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_draws_the_history_on_a_new_figure():
    learner = oc.OnnxRegressor(learning_rate=Exponential(0.4, 0.5), **QUICK)
    display = TrainingCurveDisplay.from_estimator(learner.fit(X, Y, X_val=-X, y_val=Y))
    pyplot.close(display.figure_)
    assert display.figure_.axes == [display.ax_, display.rate_ax_]
    (loss, validation), (rate,) = display.ax_.lines, display.rate_ax_.lines
    assert list(loss.get_xdata()) == [1, 2, 3]
    assert list(loss.get_ydata()) == learner.loss_curve_
    assert validation.get_ydata()[-1] == pytest.approx(np.mean((learner.predict(-X) - Y) ** 2))
    assert rate.get_ydata() == pytest.approx([0.4, 0.2, 0.1])
    assert display.rate_ax_.get_ylim()[0] <= 0
    assert legend(display.ax_) == ["training loss", "validation loss", "learning rate"]


@pytest.mark.parametrize(
    ("learner", "y"),
    [
        (make_pipeline(StandardScaler(), oc.OnnxClassifier(**QUICK)), LABELS),
        (oc.OnnxLearner(**QUICK), Y),
        (oc.DistilledRegressor(oc.OnnxRegressor(**QUICK), Ridge().fit(X, Y)), Y),
    ],
    ids=["pipeline", "learner", "distilled"],
)
def test_every_kind_of_estimator(learner, y, ax):
    display = TrainingCurveDisplay.from_estimator(learner.fit(X, y), ax=ax)
    assert display.ax_ is ax and list(display.lines_) == ["loss", "learning_rate"]
    assert len(display.lines_["loss"].get_ydata()) == 3


def test_lbfgs_has_no_rate(ax):
    learner = oc.OnnxRegressor(optimizer="lbfgs", **QUICK).fit(X.astype(float), Y)
    assert TrainingCurveDisplay.from_estimator(learner, ax=ax).rate_ax_ is None
    assert legend(ax) == ["training loss"]


def test_runs_on_the_same_axes_share_a_scale_and_a_legend(ax):
    first = [{"epoch": 1, "loss": 2.0, "learning_rate": 0.1}]
    second = [*first, {"epoch": 2, "loss": 1.0, "val_loss": 3.0, "learning_rate": 0.5}]
    TrainingCurveDisplay(first, name="a").plot(ax)
    display = TrainingCurveDisplay(second, name="b").plot(ax=ax)
    assert ax.figure.axes == [ax, display.rate_ax_] and display.rate_ax_.get_ylim()[1] >= 0.5
    assert len(legend(display.ax_)) == 5 and "a: training loss" in legend(display.ax_)
    np.testing.assert_equal(display.lines_["val_loss"].get_ydata(), [np.nan, 3.0])
    TrainingCurveDisplay([{"epoch": 1, "loss": 1.0}], name="c").plot(ax)
    assert len(legend(display.ax_)) == 6 and display.rate_ax_.get_legend() is None


def test_errors_name_the_cause(monkeypatch):
    with pytest.raises(NotFittedError):
        TrainingCurveDisplay.from_estimator(oc.OnnxRegressor())
    with pytest.raises(ValueError, match="Ridge has no history_"):
        TrainingCurveDisplay.from_estimator(Ridge().fit(X, Y))
    with pytest.raises(ValueError, match="history is empty"):
        TrainingCurveDisplay([]).plot()
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        TrainingCurveDisplay([{"epoch": 1, "loss": 1.0}]).plot()


def test_the_score_the_start_and_the_restored_epoch(ax):
    rates = {"*.bias": 0.01, "*": 0.1}
    learner = oc.OnnxRegressor(scoring="r2", early_stopping=True, learning_rate=rates, **QUICK)
    display = TrainingCurveDisplay.from_estimator(learner.fit(X, Y, X_val=X, y_val=Y), ax=ax)
    start, restored = (display.marks_[name].get_xydata()[0] for name in ("start", "restored"))
    assert list(start) == [0, learner.start_["val_score"]]
    assert list(restored) == pytest.approx([learner.best_epoch_, learner.score(X, Y)])
    assert display.lines_["val_score"].axes is display.marks_["start"].axes is display.score_ax_
    assert legend(ax)[2:] == [
        *("validation score", "start", "restored", "rate of *.bias", "rate of *")
    ]
