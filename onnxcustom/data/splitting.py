"""Setting rows aside for early stopping."""

from __future__ import annotations

import math
from itertools import pairwise

import numpy as np
from sklearn.model_selection import train_test_split

from onnxcustom.data.rows import ORIGINS, Rows

_AT_ONCE = 1 << 17
"""Rows. scikit-learn takes some 80 bytes for each, so more are split a stretch at a time."""


def hold_out(rows: Rows, share: float, seed: int, strata: np.ndarray | None) -> tuple[Rows, Rows]:
    """Split the rows into a training set and a validation set, each in its own order.

    Those that come from one row of X stay together.
    """
    origins = rows.origins() if ORIGINS in rows.columns else None
    count = len(rows) if origins is None else int(origins[-1]) + 1
    if math.ceil(share * count) >= count:
        raise ValueError(
            f"early_stopping would set aside all of n_samples={count}, at validation_fraction="
            f"{share}. Lower that, or pass X_val."
        )
    is_held = np.zeros(count, bool)
    edges = np.linspace(0, count, math.ceil(count / _AT_ONCE) + 1).astype(int)
    for start, stop in pairwise(edges):
        numbers, settings = np.arange(start, stop), {"test_size": share, "random_state": seed}
        try:
            classes = None if strata is None else strata[start:stop]
            _, held = train_test_split(numbers, stratify=classes, **settings)
        except ValueError:  # a class is too rare to be in both parts
            _, held = train_test_split(numbers, **settings)
        is_held[held] = True
    is_held = is_held if origins is None else is_held[origins]
    return rows.select(np.flatnonzero(~is_held)), rows.select(np.flatnonzero(is_held))
