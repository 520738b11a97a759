"""The ``class_weight`` parameter, as a weight for each column of the model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn.utils.class_weight import compute_class_weight

from onnxcustom.data.columns import Ragged
from onnxcustom.messages import few


def from_dict(class_weight: Mapping[Any, float], classes: np.ndarray) -> np.ndarray:
    """Read a dict of class weights. A class that is not named has the weight 1."""
    columns = {label: i for i, label in enumerate(classes.tolist())}
    balance = np.ones(len(classes))
    for label, weight in class_weight.items():
        if label not in columns:
            raise ValueError(
                f"class_weight has {label!r}, which is not among the classes "
                f"{few(np.sort(classes))}."
            )
        balance[columns[label]] = weight
    return _checked(balance, classes)


def of_labels(balance: np.ndarray, y: Any, sample_weight: np.ndarray | None) -> Any:
    """Give each label the weight of its class, times that of its row."""
    numbers, spread = _with_row_weights(y, sample_weight)
    weights = balance[np.maximum(numbers, 0)] * spread
    return y.like(weights) if isinstance(y, Ragged) else weights


def _with_row_weights(y: Any, sample_weight: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    weights = np.ones(len(y)) if sample_weight is None else sample_weight
    if isinstance(y, Ragged):
        return y.values, np.repeat(weights, y.lengths)
    return y, np.broadcast_to(weights, y.T.shape).T


def totals(y: Any, sample_weight: np.ndarray | None, count: int) -> np.ndarray:
    """Add up the weights of the labels in each of `count` columns. Negative ones are ignored."""
    y, spread = _with_row_weights(y, sample_weight)
    return np.bincount(y[y >= 0], spread[y >= 0], count)


def from_totals(rule: str, totals: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Apply scikit-learn's rule, with each class as one row of the weight of all its rows."""
    present, balance = np.flatnonzero(totals), np.ones(len(classes))
    balance[present] = compute_class_weight(
        rule, classes=present, y=present, sample_weight=totals[present]
    )
    return _checked(balance, classes)


def _checked(balance: np.ndarray, classes: np.ndarray) -> np.ndarray:
    if len(odd := np.flatnonzero(~(np.isfinite(balance) & (balance >= 0)))):
        raise ValueError(
            f"class_weight must be finite and not negative, but is {balance[odd[0]]} for "
            f"{classes.tolist()[odd[0]]!r}."
        )
    return balance
