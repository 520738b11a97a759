"""Reading the data frames of pandas, polars and pyarrow alike, with none of them imported."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import sparse


def is_by_name(X: Any) -> bool:
    """Tell whether X is a dict of arrays. Some sparse matrices are dicts too."""
    return isinstance(X, Mapping) and not sparse.issparse(X)


def column_names(data: Any) -> list[Any] | None:
    """List the names of a frame's columns; None for other data."""
    if _is_arrow(data):
        return list(data.column_names)
    return list(data.columns) if hasattr(data, "columns") else None


def select(frame: Any, names: Sequence[Any]) -> Any:
    """Return a frame of these columns, in this order."""
    return frame.select(list(names)) if _is_arrow(frame) else frame[list(names)]


def columns_of(frame: Any) -> Iterator[tuple[Any, np.ndarray]]:
    """Yield each column's name and values. Only pandas lets two columns have one name."""
    columns = (column for _, column in frame.items()) if hasattr(frame, "iloc") else None
    names = column_names(frame) or []
    return zip(names, map(to_array, columns or (frame[name] for name in names)))


def to_array(data: Any, dtype: Any = None) -> np.ndarray:
    """Convert data to an array. ``np.asarray`` would fill the nulls of an Arrow dictionary."""
    if column_names(data) and not hasattr(data, "iloc"):  # only pandas puts dates beside numbers
        columns = [values for _, values in columns_of(data)]
        has_dates = any(values.dtype.kind in "mM" for values in columns)
        dtype = object if has_dates and dtype is None else dtype
        return np.column_stack([np.asarray(values, dtype) for values in columns])
    if hasattr(data, "to_pylist") and data.null_count:
        return np.array(data.to_pylist(), dtype)
    return np.asarray(data, dtype)


def is_missing(value: Any) -> bool:
    """Tell whether a cell is None, NaN, or pandas' NA, which does not compare to itself."""
    if value is None or value is np.ma.masked:
        return True
    differs = value != value
    return bool(differs) if isinstance(differs, bool | np.bool_) else differs is value


def has_masked(data: Any) -> bool:
    """Tell whether an array, or a list of rows, has masked values, which NumPy would unmask."""
    return any(map(np.ma.is_masked, data if isinstance(data, list | tuple) else [data]))


def _is_arrow(data: Any) -> bool:
    return hasattr(type(data), "column_names")
