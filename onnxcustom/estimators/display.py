"""A plot of a run's history."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

_MAX_MARKED_EPOCHS = 20


class TrainingCurveDisplay:
    """The training loss, the validation loss and the learning rate, by epoch.

    `from_estimator` is the usual way to make one. It needs matplotlib, which is the extra ``plot``.

    Parameters
    ----------
    history : list of dict
        An estimator's ``history_``. What it does not hold is left out of the plot.
    name : str, optional
        Put before each entry of the legend, to tell runs apart on the same axes.

    Attributes
    ----------
    ax_ : matplotlib Axes
        The axes of the losses.
    rate_ax_ : matplotlib Axes or None
        Their twin, with the scale of the learning rate on the right. L-BFGS has none.
    figure_ : matplotlib Figure
        The figure that holds them.
    lines_ : dict
        The lines, under the keys ``"loss"``, ``"val_loss"`` and ``"learning_rate"``.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from onnxcustom import OnnxClassifier, TrainingCurveDisplay
    >>> X, y = load_iris(return_X_y=True)
    >>> learner = OnnxClassifier(max_iter=20, tol=None, early_stopping=True).fit(X, y)
    >>> list(TrainingCurveDisplay.from_estimator(learner).lines_)
    ['loss', 'val_loss', 'learning_rate']
    """

    def __init__(self, history: Sequence[Mapping[str, float]], *, name: str | None = None) -> None:
        self.history = history
        self.name = name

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
        return cls(estimator.history_, name=name).plot(ax)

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
        ax = _new_axes() if ax is None else ax
        self.ax_, self.figure_, self.rate_ax_ = ax, ax.figure, None
        self.lines_: dict[str, Any] = {}
        self._draw(ax, "loss", "training loss")
        if self._has("val_loss"):
            self._draw(ax, "val_loss", "validation loss")
        if self._has("learning_rate"):
            self.rate_ax_ = _twin_of(ax) or _new_twin(ax)
            color = "grey" if self.name is None else self.lines_["loss"].get_color()
            self._draw(self.rate_ax_, "learning_rate", "learning rate", color=color, linestyle=":")
        ax.set(xlabel="epoch", ylabel="loss")
        ax.locator_params(axis="x", integer=True, min_n_ticks=1)
        lines = [*ax.lines, *(twin.lines if (twin := _twin_of(ax)) else ())]
        ax.legend(handles=[line for line in lines if not line.get_label().startswith("_")])
        return self

    def _has(self, key: str) -> bool:
        return any(key in record for record in self.history)

    def _draw(self, ax: Any, key: str, label: str, **style: Any) -> None:
        (self.lines_[key],) = ax.plot(
            [record["epoch"] for record in self.history],
            [record.get(key, np.nan) for record in self.history],
            label=label if self.name is None else f"{self.name}: {label}",
            marker="." if len(self.history) <= _MAX_MARKED_EPOCHS else None,
            **style,
        )


def _new_axes() -> Any:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError(
            "TrainingCurveDisplay needs matplotlib, which is the extra 'plot' of onnxcustom. "
            "Run: pip install matplotlib"
        ) from error
    return pyplot.subplots(layout="constrained")[1]


def _twin_of(ax: Any) -> Any:
    """The axes of the rates, or None. Runs that are drawn together share them, and so a scale."""
    return next((twin for twin in ax.figure.axes if twin.get_label() == _twin_label(ax)), None)


def _new_twin(ax: Any) -> Any:
    twin = ax.twinx()
    twin.set(label=_twin_label(ax), ylabel="learning rate")
    # Behind the losses, so that their legend, which keeps clear of them, is not drawn over.
    twin.set(zorder=ax.get_zorder() - 1, facecolor=ax.get_facecolor())
    twin.patch.set_visible(True)
    ax.patch.set_visible(False)
    twin.update_datalim([(1, 0)], updatex=False)  # from zero, so that rates read as proportions
    return twin


def _twin_label(ax: Any) -> str:
    return f"learning rates of {id(ax)}"
