"""Telling texts and lists of ids from arrays, in the containers that users hold them in."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnxcustom.data.containers import dataset_kind, python_rows, unwrapped
from onnxcustom.data.frames import column_names, is_missing, to_array
from onnxcustom.messages import brief

SEQUENCES = (list, tuple, np.ndarray)


def as_rows(X: Any) -> list[Any]:
    """List the rows of a list, an array, a column or a frame, as Python's objects."""
    X = unwrapped(X) if dataset_kind(X) else X
    return list(X) if isinstance(X, list | tuple) else python_rows(X)


def _is_of_objects(X: Any) -> bool:
    """Tell whether X is a collection of rows that may be something other than numbers."""
    if isinstance(X, list | tuple):
        return True
    if not (hasattr(X, "__array__") and hasattr(X, "__getitem__")) or hasattr(X, "__dask_graph__"):
        return False
    if column_names(X) is not None or not isinstance(getattr(X, "dtype", None), np.dtype):
        return to_array(X[:1]).dtype.kind in "OUT" or _is_column(X)
    return X.ndim > 0 and X.dtype.kind in "OUT"


def _is_column(X: Any) -> bool:
    """Tell whether X has one axis, which is told without converting it."""
    return len(X.shape) == 1 if hasattr(X, "shape") else hasattr(X, "to_pylist")


def first_row(X: Any) -> Any:
    """Return the first row of a list or a column of objects; None for other data."""
    if not _is_of_objects(X) or column_names(X) is not None:
        return None
    return next(iter(as_rows(X.iloc[:1] if hasattr(X, "iloc") else X[:1])), None)


def holds_text(X: Any) -> bool:
    """Tell whether the first thing in X that is neither missing nor empty is a string."""
    for row in as_rows(X) if _is_of_objects(X) else ():
        for item in row if isinstance(row, SEQUENCES) and np.iterable(row) else [row]:
            if isinstance(item, (*SEQUENCES, str, bytes)) or not is_missing(item):
                return isinstance(item, str | bytes)
    return False


def is_nested(X: Any) -> bool:
    """Tell whether X is a list, or a column, of lists."""
    if not isinstance(X, list | tuple) and not (_is_column(X) and _is_of_objects(X)):
        return False
    first = as_rows(X.iloc[:1] if hasattr(X, "iloc") else X[:1])
    return bool(first) and isinstance(first[0], SEQUENCES) and np.iterable(first[0])


def is_uneven(X: Any) -> bool:
    """Tell whether X is lists of several lengths."""
    if not is_nested(X):
        return False
    return len({len(row) if isinstance(row, SEQUENCES) else -1 for row in as_rows(X)}) > 1


def check_text(text: Any, row: int, name: str) -> str:
    if isinstance(text, str):
        return text
    if not isinstance(text, SEQUENCES) and is_missing(text):
        raise ValueError(f"{name} has a missing text in row {row}. Drop it, or fill it in with ''.")
    raise ValueError(f"{name} has {brief(repr(text), 60)} in row {row}, which is not a string.")


def as_ids(row: Any, number: int, name: str) -> np.ndarray:
    ids = np.asarray(row)
    is_whole = ids.ndim == 1 and ids.dtype.kind in "iubf" and not (ids % 1).any()
    if not is_whole or not ((ids >= 0) & (ids < 2**31)).all():
        raise ValueError(
            f"row {number} of {name!r} is {brief(repr(row), 60)}, but it has to be a list of whole "
            "numbers, none of them negative."
        )
    return ids


def check_even(rows: Any, name: str) -> None:
    """Raise if a list of rows, or a column of lists, has rows of several shapes."""
    is_column = getattr(rows, "ndim", 0) == 1 and getattr(rows, "dtype", None) == np.dtype(object)
    if not (is_column or isinstance(rows, list | tuple)):
        return
    first = next(iter(rows), None)
    if not isinstance(first, SEQUENCES):
        return
    shape = shape_of(first)
    for number, row in enumerate(rows):
        if (other := shape_of(row)) != shape:
            raise ValueError(
                f"the rows of {name} differ in length: row 0 has the shape {shape}, but row "
                f"{number} has {other}. Pad or cut them to one length."
            )


def shape_of(part: Any) -> tuple[int, ...]:
    """Return the shape of an array or a frame; of nested lists, that of their first items."""
    if hasattr(part, "shape"):
        return tuple(part.shape)
    if isinstance(part, list | tuple):
        return (len(part), *(shape_of(part[0]) if part else ()))
    return np.shape(part)
