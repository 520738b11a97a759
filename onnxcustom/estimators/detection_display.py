"""A plot of pictures with their boxes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from onnxcustom.data.boxes import Boxes, read_boxes
from onnxcustom.data.containers import unwrapped
from onnxcustom.estimators.display import new_axes
from onnxcustom.processors.images import load_upright

_MAX_PICTURES = 12
_INCHES = 4  # the width of a picture
_GAP, _EDGE = 0.02, 0.05  # shares of a picture
_PLAIN_TEXT = {"parse_math": False, "usetex": False}


class DetectionDisplay:
    """A grid of up to 12 pictures, with predicted boxes solid and true ones dashed.

    Each class has a colour. It needs matplotlib, which is the extra ``plot``.

    Parameters
    ----------
    images : list of paths or pictures
        As a detector takes them. The first 12 are shown, upright by EXIF.
    predictions : list of dict, or None
        The ``"boxes"``, ``"labels"`` and ``"scores"`` of each picture. Pass None to look at a data
        set alone.
    truths : list of dict, optional
        The ``"boxes"`` and ``"labels"`` of each picture, as in y.

    Attributes
    ----------
    ax_ : matplotlib Axes
        The axes that the grid fills.
    axes_ : list of matplotlib Axes
        Those of each picture, in its own pixels.
    figure_ : matplotlib Figure
        The figure that holds them.
    colors_ : dict
        The colour of each class that is shown.

    Examples
    --------
    >>> import numpy as np
    >>> from onnxcustom import DetectionDisplay
    >>> picture = np.zeros((48, 64, 3), np.uint8)
    >>> found = {"boxes": [[8, 8, 40, 30]], "labels": ["cat"], "scores": [0.9]}
    >>> display = DetectionDisplay([picture], [found]).plot()
    >>> [text.get_text() for text in display.axes_[0].texts]
    ['cat 0.90']
    """

    def __init__(
        self, images: Any, predictions: Sequence[Mapping[str, Any]] | None, truths: Any = None
    ) -> None:
        self.images = images
        self.predictions = predictions
        self.truths = truths

    @classmethod
    def from_estimator(cls, detector: Any, X: Any, y: Any = None, *, ax: Any = None) -> Self:
        """Plot what a detector finds.

        Parameters
        ----------
        detector : estimator
            One whose ``predict`` gives boxes.
        X : list of paths or pictures
            All are predicted and the first 12 are shown, so pass a slice of a large set.
        y : list of dict, optional
            The true boxes.
        ax : matplotlib Axes, optional
            By default those of a new figure.

        Returns
        -------
        DetectionDisplay
        """
        return cls(X, detector.predict(X), y).plot(ax)

    def plot(self, ax: Any = None) -> Self:
        """Draw the pictures and their boxes.

        Parameters
        ----------
        ax : matplotlib Axes, optional
            The grid fills them. By default those of a new figure.

        Returns
        -------
        self
        """
        pictures, count = load_upright(unwrapped(self.images), _MAX_PICTURES)
        if not count:
            raise ValueError("there are no pictures to show. Pass at least one.")
        predictions = [{}] * count if self.predictions is None else list(self.predictions)
        truths = read_boxes([None] * count if self.truths is None else self.truths)
        for name, rows in (("predictions", predictions), ("truths", truths)):
            if len(rows) != count:
                raise ValueError(
                    f"there are {count} pictures, but {len(rows)} rows of {name}. Give one for "
                    "each picture."
                )
        found, truths = read_boxes(predictions[: len(pictures)]), truths[: len(pictures)]
        self._lay_out(ax, pictures)
        self.colors_ = _choose_colors([*truths, *found])
        for axes, picture, truth, row, given in zip(
            self.axes_, pictures, truths, found, predictions
        ):
            height, width = picture.shape[:2]
            axes.imshow(picture, extent=(0, width, height, 0))
            axes.set(xlim=(0, width), ylim=(height, 0))
            for box, label in zip(truth.boxes, truth.labels.tolist()):
                self._draw(axes, box, label, None)
            scored = zip(row.boxes, row.labels.tolist(), given["scores"] if len(row.boxes) else ())
            for box, label, score in sorted(scored, key=lambda x: x[2]):  # the best on top
                self._draw(axes, box, label, float(score))
        return self

    def _lay_out(self, ax: Any, pictures: Sequence[np.ndarray]) -> None:
        columns = math.ceil(math.sqrt(len(pictures)))
        rows = math.ceil(len(pictures) / columns)
        if ax is None:
            tall = np.clip(np.median([x.shape[0] / x.shape[1] for x in pictures]), 0.25, 2)
            ax = new_axes(type(self).__name__, (_INCHES * columns, _INCHES * rows * tall))
        self.ax_, self.figure_, self.axes_ = ax, ax.figure, [ax]
        if len(pictures) > 1:
            width, height = 1 / columns, 1 / rows
            cells = (divmod(number, columns) for number in range(len(pictures)))
            self.axes_ = [
                ax.inset_axes(
                    (j * width, 1 - (i + 1) * height, width * (1 - _GAP), height * (1 - _GAP))
                )
                for i, j in cells
            ]
        for axes in (ax, *self.axes_):
            axes.set_axis_off()

    def _draw(self, axes: Any, box: np.ndarray, label: Any, score: float | None) -> None:
        """Draw a prediction, named at its top; or, with no score, a truth, named at its bottom."""
        from matplotlib.patches import Rectangle

        (x1, y1, x2, y2), color = box, self.colors_[label]
        style = "--" if score is None else "-"
        axes.add_patch(
            Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, edgecolor=color, linestyle=style)
        )
        # Outside the box, so as not to hide a small object, unless the picture ends there.
        height = axes.get_ylim()[0]
        if score is None:
            text, y, side = label, y2, "top" if y2 < (1 - _EDGE) * height else "bottom"
        else:
            text, y, side = f"{label} {score:.2f}", y1, "bottom" if y1 > _EDGE * height else "top"
        ground = {"facecolor": "white" if score is None else color, "edgecolor": "none", "pad": 1}
        axes.text(
            x1, y, str(text), va=side, size=7, color="black", clip_on=True,
            bbox=ground | {"alpha": 0.7}, **_PLAIN_TEXT,
        )  # fmt: skip


def _choose_colors(rows: Sequence[Boxes]) -> dict[Any, Any]:
    """Give each class a hue. A data set's classes keep theirs from one plot to the next."""
    from matplotlib.colors import hsv_to_rgb

    shown = dict.fromkeys(label for row in rows for label in row.labels.tolist())
    order = dict.fromkeys([*(rows[0].classes or ()), *sorted(shown, key=str)])
    golden = (math.sqrt(5) - 1) / 2  # steps of this share of a turn stay far apart
    return {
        label: tuple(hsv_to_rgb((number * golden % 1, 0.75, 0.95)).tolist())
        for number, label in enumerate(order)
        if label in shown
    }
