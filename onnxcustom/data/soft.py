"""Soft labels: a y that holds the probability of each class."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from onnxcustom.data.frames import column_names, has_masked, to_array
from onnxcustom.data.nested import is_uneven
from onnxcustom.messages import few

_ROUNDING = 0.02
"""How far from 1 a row may add up, as one that was saved with two decimals does."""


@dataclass(frozen=True)
class SoftLabels:
    probabilities: np.ndarray
    names: np.ndarray | None
    """The class of each column, if y is a frame."""

    @property
    def classes(self) -> np.ndarray:
        """Those that y speaks of, sorted."""
        return np.arange(self.probabilities.shape[1]) if self.names is None else np.sort(self.names)

    def for_columns(self, classes: np.ndarray) -> np.ndarray:
        """Return the probabilities for a model whose columns are these classes."""
        if self.names is None:
            if self.probabilities.shape[1] != len(classes):
                raise ValueError(
                    f"y has {self.probabilities.shape[1]} columns of probabilities, but the model "
                    f"scores {len(classes)} classes."
                )
            refuse_unsorted(classes)
            return self.probabilities
        names = self.names.tolist()
        if len(names) != len(classes) or {*names} != {*classes.tolist()}:
            raise ValueError(f"y has the columns {few(names)}, but the classes are {few(classes)}.")
        columns = {name: i for i, name in enumerate(names)}
        return self.probabilities[:, [columns[label] for label in classes.tolist()]]


def refuse_unsorted(classes: Any) -> None:
    if list(classes) != sorted(classes):
        raise ValueError(
            f"the classes {few(classes)} are not in sorted order, so it is open which column of y "
            "is which. Pass y as a DataFrame with a column for each class."
        )


def read_soft(y: Any, *, may_be_certain: bool = False) -> SoftLabels | None:
    """Read y as soft labels; None unless it is a matrix with fractions in it.

    Zeros and ones alone mark several labels, except to a model that is known to choose one.
    """
    if sparse.issparse(y) or has_masked(y) or is_uneven(y):
        return None
    array = to_array(y)
    if array.ndim != 2 or array.shape[1] < 2 or array.dtype.kind not in "fiub" or not array.size:
        return None
    if not (may_be_certain or array.dtype.kind == "f") or not np.isfinite(array).all():
        return None
    totals = array.sum(axis=1, dtype=float)
    odd = np.flatnonzero((np.abs(totals - 1) > _ROUNDING) | (array < 0).any(axis=1))
    has_fractions = (array % 1).any()
    if len(odd) and has_fractions:
        raise ValueError(
            f"Unknown label type: continuous. y holds fractions, but row {odd[0]} is not the "
            "probabilities of the classes, which add up to 1. For numbers, use OnnxRegressor."
        )
    if len(odd) or not (has_fractions or may_be_certain):
        return None
    names = column_names(y)
    return SoftLabels(array / totals[:, None], None if names is None else np.array(names))
