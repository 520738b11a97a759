"""Rounding trained weights back to float16 or bfloat16, without losing small steps."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnxcustom.graph.types import widened


def round_to_stored(array: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    """Convert a trained array to the type that the file stores it in.

    A gentle fit moves most weights by less than half the gap between two half floats, so rounding
    to the nearest would undo it. Each goes to one of its two neighbours instead, by odds that keep
    its mean. The draws are always the same, and a weight that has not moved keeps its bits.
    """
    nearest = array.astype(dtype, copy=False)
    if array.dtype == dtype or widened(dtype) == dtype:
        return nearest
    draws = 1 - np.random.default_rng(0).random(array.shape, np.float32)
    with np.errstate(invalid="ignore", over="ignore"):  # at infinities, which stay as they are
        error = array - nearest.astype(array.dtype)
        other = np.nextafter(nearest, np.copysign(np.inf, error).astype(dtype))
        gap = abs(other.astype(array.dtype) - nearest.astype(array.dtype))
        return np.where(draws * gap < abs(error), other, nearest)
