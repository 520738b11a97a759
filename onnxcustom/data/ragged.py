"""Telling the user which rows differ in length, where NumPy would only say that some do."""

from __future__ import annotations

from typing import Any

import numpy as np

_NESTED = (list, tuple, np.ndarray)


def check_even(rows: Any, name: str) -> None:
    """Raise if a list of rows, or a column of lists, has rows of several shapes."""
    is_column = getattr(rows, "ndim", 0) == 1 and getattr(rows, "dtype", None) == np.dtype(object)
    if not (is_column or isinstance(rows, list | tuple)):
        return
    first = next(iter(rows), None)
    if not isinstance(first, _NESTED):
        return
    shape = shape_of(first)
    for number, row in enumerate(rows):
        if (other := shape_of(row)) != shape:
            raise ValueError(
                f"the rows of {name} differ in length: row 0 has the shape {shape}, but row "
                f"{number} has {other}. Pad or cut them to one length."
            )


def shape_of(part: Any) -> tuple[int, ...]:
    """The shape of an array or a frame; of nested lists, that of their first items."""
    if hasattr(part, "shape"):
        return tuple(part.shape)
    if isinstance(part, list | tuple):
        return (len(part), *(shape_of(part[0]) if part else ()))
    return np.shape(part)
