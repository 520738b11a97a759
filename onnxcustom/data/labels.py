"""Class labels: reading them from y, and turning them into the numbers of columns."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.exceptions import DataConversionWarning
from sklearn.utils.multiclass import type_of_target

from onnxcustom.data.arrays import check_cast
from onnxcustom.data.deferred import blocks
from onnxcustom.data.frames import has_masked, is_missing, to_array
from onnxcustom.messages import few

IGNORED = -100
"""The label of a token or pixel that has none, as in PyTorch and Hugging Face."""


def read_labels(y: Any) -> Any:
    """Read y as an array; or, if it is a sparse matrix of zeros and ones, in CSR form."""
    if sparse.issparse(y) and y.ndim == 2 and y.shape[0] > 0 and y.shape[1] > 1:
        matrix = sparse.csr_array(y, copy=True)
        matrix.sum_duplicates()
        if _are_indicators(matrix):
            return matrix
    labels = _as_array(dense(y))
    if labels.ndim == 0 or labels.size == 0:
        raise ValueError(
            f"y has 0 sample(s) (shape={labels.shape}); it needs a label for each row."
        )
    if labels.dtype.kind == "f":
        check_cast(labels, labels.dtype, "y")
        if any((part % 1).any() for part in blocks(labels)):
            raise ValueError(
                "Unknown label type: continuous. y holds fractions, not classes; use OnnxRegressor."
            )
    elif labels.dtype.kind == "O":
        labelled = [label for label in labels.flat if not _is_ignored(label)]
        if any(map(is_missing, labelled)):
            raise ValueError("Input y contains NaN or None. Drop the rows that have no label.")
        if labels.ndim == 1 and len(labelled) < len(labels):
            raise ValueError(f"y has {IGNORED} among its words. Drop the rows that have no label.")
        if not all(isinstance(label, str) for label in labelled):
            raise ValueError(
                "Unknown label type: y is an object array that does not hold strings alone. "
                "Convert it with y.astype(int) or y.astype(str)."
            )
    elif labels.dtype.kind not in "iubU":
        type_of_target(labels, "y", raise_unknown=True)
    return np.asarray(labels)


def _as_array(y: Any) -> np.ndarray:
    """Convert y to an array, without dropping a mask or making a word of NaN or `IGNORED`."""
    if has_masked(y):
        raise ValueError(
            "y has masked labels. Drop those rows; or, for tokens and pixels, mark them with "
            f"y.filled({IGNORED})."
        )
    labels = to_array(y)
    if labels.dtype.kind == "T":
        labels = labels.astype(object)
    if labels.dtype.kind == "U" and not isinstance(y, np.ndarray) and (labels == "nan").any():
        labels = to_array(y, object)
    if labels.dtype.kind in "OU" and labels.ndim > 1:
        gaps = labels.astype(str, copy=False) == str(IGNORED)
        if gaps.any():
            labels = np.where(gaps, IGNORED, labels.astype(object))
    return labels


def _is_ignored(label: Any) -> bool:
    return isinstance(label, int | np.integer) and bool(label == IGNORED)


def dense(y: Any) -> Any:
    return y.toarray() if sparse.issparse(y) else y


def one_per_row(y: np.ndarray) -> np.ndarray:
    """Return one label for each row."""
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


def is_multilabel(y: np.ndarray) -> bool:
    """Tell whether y has a column for each of several labels."""
    return y.ndim == 2 and y.shape[-1] > 1


def _are_indicators(y: Any) -> bool:
    parts = blocks(y.data if sparse.issparse(y) else y)
    return y.dtype.kind in "fiub" and all(((part == 0) | (part == 1)).all() for part in parts)


def check_indicators(y: Any) -> None:
    if not _are_indicators(y):
        raise ValueError(
            f"y has the shape {y.shape}, so it must hold a 0 or a 1 for each label of each row. "
            "Tags may be given as sets. Several multiclass targets are for OnnxLearner."
        )


def labelled(y: np.ndarray) -> np.ndarray:
    """Mark where y has a label. Only those of tokens and pixels may be left out."""
    return np.ones(y.shape, bool) if y.ndim == 1 or y.dtype.kind == "U" else y != IGNORED


def seen_classes(y: Any, declared: Any) -> np.ndarray:
    """Return the sorted labels: those `declared`, or else those in y."""
    if declared is not None:
        listed = list(declared) if np.iterable(declared) and not isinstance(declared, str) else []
        if y.ndim > 1:  # np.unique(y) has the mark too
            listed = [label for label in listed if not _is_ignored(label)]
        if not listed:
            raise ValueError(f"classes must list all the labels, not be {declared!r}.")
        is_array = isinstance(declared, np.ndarray) and declared.dtype.kind != "T"
        return np.unique(np.array(listed, declared.dtype if is_array else None))
    if sparse.issparse(y):
        return np.arange(2).astype(y.dtype)
    if not (present := labelled(y)).any():
        raise ValueError(f"y has no labels: all are {IGNORED}, which marks those to ignore.")
    return np.unique(y[present])


def union(parts: Iterable[np.ndarray]) -> np.ndarray:
    """Merge arrays of classes. Each waits until there are as many new labels as known ones."""
    waiting: list[np.ndarray] = []
    count = 0
    for part in parts:
        waiting.append(part)
        if (count := count + len(part)) > 2 * len(waiting[0]):
            waiting = [np.unique(np.concatenate(waiting))]
            count = len(waiting[0])
    return np.unique(np.concatenate(waiting))


def warn_of_ignored_rows(seen: np.ndarray) -> None:
    """Warn if `IGNORED` stands among class numbers, as a label of whole rows."""
    if seen.dtype.kind in "fi" and len(seen) > 1 and seen[0] == IGNORED and seen[1] in (0, 1):
        warnings.warn(
            f"y has the label {IGNORED}, which is taken for a class: only tokens and pixels are "
            "ignored by it. Drop those rows, or list it in classes= if it is a class.",
            stacklevel=2,
        )


def to_columns(y: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Find the column of each label, and `IGNORED` where there is none."""
    present = labelled(y)
    values = y[present]
    strangers = np.ones(len(values), bool)
    if (values.dtype.kind in "OU") == (classes.dtype.kind in "OU"):
        order = np.argsort(classes)
        found = order[np.searchsorted(classes, values, sorter=order) % len(classes)]
        strangers = classes[found] != values
    if strangers.any():
        raise ValueError(
            f"y has the labels {few(np.unique(values[strangers]))}, which are not among the "
            f"classes {few(classes)}. Declare every class in the first call, with classes=."
        )
    columns = np.full(y.shape, IGNORED, np.int64)
    columns[present] = found if len(values) else 0
    return columns
