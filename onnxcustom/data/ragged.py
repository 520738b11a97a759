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
    shape = _shape(first)
    for number, row in enumerate(rows):
        if (other := _shape(row)) != shape:
            raise ValueError(
                f"the rows of {name} differ in length: row 0 has the shape {shape}, but row "
                f"{number} has {other}. Pad or cut them to one length."
            )


def _shape(row: Any) -> tuple[int, ...]:
    if isinstance(row, np.ndarray):
        return row.shape
    return (len(row), *(_shape(row[0]) if row else ())) if isinstance(row, list | tuple) else ()
