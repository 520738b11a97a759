"""Class labels: reading them from y, and matching them to the model's columns."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.exceptions import DataConversionWarning
from sklearn.utils.multiclass import type_of_target

from onnxcustom.data.arrays import check_cast

IGNORED = -100
"""The label of a token or pixel that has none, as in PyTorch and Hugging Face."""


def read_labels(y: Any) -> np.ndarray:
    labels = y.toarray() if sparse.issparse(y) else np.asarray(y)
    if labels.ndim == 0 or labels.size == 0:
        raise ValueError(
            f"y has 0 sample(s) (shape={labels.shape}); it needs a label for each row."
        )
    if labels.dtype.kind == "f":
        check_cast(labels, labels.dtype, "y")
        if (labels % 1).any():
            raise ValueError(
                "Unknown label type: continuous. y holds fractions, not classes; use OnnxRegressor."
            )
    elif labels.dtype.kind == "O":
        labelled = [
            label for label in labels.flat if not (isinstance(label, int) and label == IGNORED)
        ]
        if any(label is None or (label != label) is not False for label in map(_plain, labelled)):
            raise ValueError("Input y contains NaN or None. Drop the rows that have no label.")
        if not all(isinstance(label, str) for label in labelled):
            raise ValueError(
                "Unknown label type: y is an object array that does not hold strings alone. "
                "Convert it with y.astype(int) or y.astype(str)."
            )
    elif labels.dtype.kind not in "iubU":
        type_of_target(labels, "y", raise_unknown=True)
    return np.asarray(labels)


def _plain(label: Any) -> Any:
    return label.item() if isinstance(label, np.generic) else label


def as_column(y: np.ndarray) -> np.ndarray:
    """One label for each row."""
    if y.ndim == 2 and y.shape[1] == 1:
        warnings.warn(
            "A column-vector y was passed when a 1d array was expected. Pass y.ravel().",
            DataConversionWarning,
            stacklevel=2,
        )
        return y[:, 0]
    if y.ndim != 1:
        raise ValueError(f"y has the shape {y.shape}, but there is one class for each row.")
    return y


def is_multilabel(y: np.ndarray, rank: int) -> bool:
    """Whether y has a column of zeros and ones for each of the scores, which have this rank."""
    return y.ndim == max(rank, 2) and y.shape[-1] > 1


def check_indicators(y: np.ndarray) -> None:
    if y.dtype.kind not in "fiub" or not ((y == 0) | (y == 1)).all():
        raise ValueError(
            f"y has the shape {y.shape}, so it must hold a 0 or a 1 for each label of each row. "
            "Several multiclass targets are for OnnxLearner."
        )


def labelled(y: np.ndarray) -> np.ndarray:
    """Where y has a label. Only those of tokens and pixels may be left out."""
    return np.ones(y.shape, bool) if y.ndim == 1 or y.dtype.kind == "U" else y != IGNORED


def seen_classes(y: np.ndarray, declared: Any) -> np.ndarray:
    if declared is None and not labelled(y).any():
        raise ValueError(f"y has no labels: all are {IGNORED}, which marks those to ignore.")
    return np.unique(y[labelled(y)] if declared is None else np.asarray(declared))


def match_classes(seen: np.ndarray, named: np.ndarray | None, count: int) -> np.ndarray:
    """The class of each of `count` columns, from those `seen` and those that the model `named`."""
    if named is not None and len(named) == count:
        own = {label: label for label in seen.tolist()}
        if strangers := [label for label in own if label not in named.tolist()]:
            raise ValueError(
                f"y has the labels {strangers}, but the model's classes are {_few(named)}. "
                "Use those, or give the model a new last layer with Head."
            )
        if len(seen) < count:
            return named
        return np.array([own[label] for label in named.tolist()], seen.dtype)
    if len(seen) == count:
        return seen
    if seen.dtype.kind in "fiub" and len(seen) and seen.min() >= 0 and seen.max() < count:
        return np.arange(count).astype(
            seen.dtype if count <= 2 else np.promote_types(seen.dtype, int)
        )
    raise ValueError(
        f"the model scores {count} classes, but y has {len(seen)}: {_few(seen)}. Number the "
        f"labels from 0 to {count - 1}, declare them all with partial_fit(classes=...), or give "
        "the model a new last layer with Head."
    )


def to_columns(y: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """The column of each label, and `IGNORED` where there is none."""
    present = labelled(y)
    values = y[present]
    strangers = np.ones(len(values), bool)
    if (values.dtype.kind in "OU") == (classes.dtype.kind in "OU"):
        order = np.argsort(classes)
        found = order[np.searchsorted(classes, values, sorter=order) % len(classes)]
        strangers = classes[found] != values
    if strangers.any():
        raise ValueError(
            f"y has the labels {_few(np.unique(values[strangers]))}, which are not among the "
            f"classes {_few(classes)}. Declare every class in the first call, with classes=."
        )
    columns = np.full(y.shape, IGNORED, np.int64)
    columns[present] = found if len(values) else 0
    return columns


def _few(labels: np.ndarray) -> str:
    return str(labels.tolist()) if len(labels) <= 12 else f"{labels[:12].tolist()} and more"
