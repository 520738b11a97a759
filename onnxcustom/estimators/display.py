"""A plot of a run's history."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any, Self

import numpy as np
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

_MAX_MARKED_EPOCHS = 20
_SCORE, _RATE = "validation score", "learning rate"
_CIRCLE = {"marker": "o", "markersize": 8, "fillstyle": "none"}
_STAR = {"marker": "*", "markersize": 12}
_DOTS = (":", "-.", (0, (1, 4)), (0, (6, 2, 1, 2, 1, 2)))


class TrainingCurveDisplay:
    """The training loss, the validation loss and score, and the learning rate, by epoch.

    `from_estimator` is the usual way to make one. It needs matplotlib, which is the extra ``plot``.

    Parameters
    ----------
    history : list of dict
        An estimator's ``history_``. What it does not hold is left out of the plot.
    name : str, optional
        Put before each entry of the legend, to tell runs apart on the same axes.
    start : dict, optional
        An estimator's ``start_``, which is marked on the validation curves with a circle.
    best_epoch : int, optional
        An estimator's ``best_epoch_``, which is marked with a star.

    Attributes
    ----------
    ax_ : matplotlib Axes
        The axes of the losses.
    rate_ax_ : matplotlib Axes or None
        Their twin, with the scale of the learning rate on the right. L-BFGS has none.
    score_ax_ : matplotlib Axes or None
        Another twin, with the scale of ``val_score``, if there is one.
    figure_ : matplotlib Figure
        The figure that holds them.
    lines_ : dict
        The lines, under the names of their columns in the history.
    marks_ : dict
        The marks, as ``"start"`` and ``"restored"``, on the score if there is one.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from onnxcustom import OnnxClassifier, TrainingCurveDisplay
    >>> X, y = load_iris(return_X_y=True)
    >>> learner = OnnxClassifier(max_iter=20, tol=None, early_stopping=True).fit(X, y)
    >>> list(TrainingCurveDisplay.from_estimator(learner).lines_)
    ['loss', 'val_loss', 'learning_rate']
    """

    def __init__(
        self,
        history: Sequence[Mapping[str, float]],
        *,
        name: str | None = None,
        start: Mapping[str, float] | None = None,
        best_epoch: int | None = None,
    ) -> None:
        self.history = history
        self.name = name
        self.start = start
        self.best_epoch = best_epoch

    @classmethod
    def from_estimator(cls, estimator: Any, *, ax: Any = None, name: str | None = None) -> Self:
        """Plot the history of a fitted estimator.

        Parameters
        ----------
        estimator : estimator
            One that has ``history_``, or a Pipeline that ends in one.
        ax : matplotlib Axes, optional
            By default those of a new figure.
        name : str, optional
            Put before each entry of the legend.

        Returns
        -------
        TrainingCurveDisplay
        """
        while isinstance(estimator, Pipeline):
            estimator = estimator[-1]
        if not hasattr(estimator, "history_"):
            check_is_fitted(estimator)
            raise ValueError(
                f"{type(estimator).__name__} has no history_. Pass the learner itself, such as "
                "the best_estimator_ of a search, or the estimator_ of a DataParallel."
            )
        start, best = (getattr(estimator, key, None) for key in ("start_", "best_epoch_"))
        return cls(estimator.history_, name=name, start=start, best_epoch=best).plot(ax)

    def plot(self, ax: Any = None) -> Self:
        """Draw the curves.

        Parameters
        ----------
        ax : matplotlib Axes, optional
            By default those of a new figure.

        Returns
        -------
        self
        """
        if not self.history:
            raise ValueError("the history is empty. Train for at least one whole epoch.")
        ax = new_axes(type(self).__name__) if ax is None else ax
        self.ax_, self.figure_, self.rate_ax_, self.score_ax_ = ax, ax.figure, None, None
        self.lines_: dict[str, Any] = {}
        self.marks_: dict[str, Any] = {}
        self._draw(ax, "loss", "training loss")
        if self._has("val_loss"):
            self._draw(ax, "val_loss", "validation loss")
            self._mark("val_loss")
        if self._has("val_score"):
            self.score_ax_ = _twin(ax, _SCORE)
            color = "C2" if self.name is None else self.lines_["loss"].get_color()
            self._draw(self.score_ax_, "val_score", _SCORE, color=color, linestyle="--")
            self._mark("val_score")
        if self._has("learning_rate"):
            self._draw_rates(ax)
        ax.set(xlabel="epoch", ylabel="loss")
        ax.locator_params(axis="x", integer=True, min_n_ticks=1)
        twins = _twins_of(ax)
        if len(twins) > 1:
            twins[_RATE].spines["right"].set_position(("outward", 55))
        lines = [line for axes in (ax, *twins.values()) for line in axes.lines]
        # Left to itself, a legend avoids only the losses, and covers a score that has risen.
        place = "center right" if _SCORE in twins else "best"
        ax.legend(handles=[line for line in lines if line.get_label()[0] != "_"], loc=place)
        return self

    def _has(self, key: str) -> bool:
        return any(key in record for record in self.history)

    def _label(self, label: str) -> str:
        return label if self.name is None else f"{self.name}: {label}"

    def _draw(self, ax: Any, key: str, label: str, **style: Any) -> None:
        (self.lines_[key],) = ax.plot(
            [record["epoch"] for record in self.history],
            [record.get(key, np.nan) for record in self.history],
            label=self._label(label),
            marker="." if len(self.history) <= _MAX_MARKED_EPOCHS else None,
            **style,
        )

    def _draw_rates(self, ax: Any) -> None:
        self.rate_ax_ = _twin(ax, _RATE)
        self.rate_ax_.update_datalim([(1, 0)], updatex=False)  # so that rates read as proportions
        color = "grey" if self.name is None else self.lines_["loss"].get_color()
        prefix = "learning_rate_"
        keys = dict.fromkeys(k for record in self.history for k in record if k.startswith(prefix))
        labels = {key: f"rate of {key.removeprefix(prefix)}" for key in keys}
        for (key, label), style in zip((labels or {"learning_rate": _RATE}).items(), cycle(_DOTS)):
            self._draw(self.rate_ax_, key, label, color=color, linestyle=style)

    def _mark(self, key: str) -> None:
        """Mark the start and the restored epoch on a curve. The legend has each mark once."""
        line, start = self.lines_[key], [] if self.start is None else [self.start]
        restored = [r for r in (*start, *self.history) if r["epoch"] == self.best_epoch][:1]
        for name, records, style in (("start", start, _CIRCLE), ("restored", restored, _STAR)):
            if records and key in records[0]:
                if name in self.marks_:
                    self.marks_[name].set_label("_")
                point, label = (records[0]["epoch"], records[0][key]), self._label(name)
                (self.marks_[name],) = line.axes.plot(
                    *point, label=label, color=line.get_color(), linestyle="none", **style
                )


def new_axes(display: str, size: tuple[float, float] | None = None) -> Any:
    """Make the axes of a new figure, of this size in inches."""
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError(
            f"{display} needs matplotlib, which is the extra 'plot' of onnxcustom. "
            "Run: pip install matplotlib"
        ) from error
    return pyplot.subplots(figsize=size, layout="constrained")[1]


def _twins_of(ax: Any) -> dict[str, Any]:
    """Find the axes of the scores and the rates, which runs that are drawn together share."""
    found = {twin.get_label(): twin for twin in ax.figure.axes}
    return {what: found[key] for what in (_SCORE, _RATE) if (key := f"{what} of {id(ax)}") in found}


def _twin(ax: Any, what: str) -> Any:
    if what in (twins := _twins_of(ax)):
        return twins[what]
    twin = ax.twinx()
    twin.set(label=f"{what} of {id(ax)}", ylabel=what)
    # Behind the losses, so that their legend, which keeps clear of them, is not drawn over.
    twin.set(zorder=ax.get_zorder() - 1, facecolor=ax.get_facecolor())
    twin.patch.set_visible(not twins)
    ax.patch.set_visible(False)
    return twin
