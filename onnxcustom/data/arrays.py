"""Checks on the numbers in the data, made without copying it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import check_array

from onnxcustom.data.columns import Deferred
from onnxcustom.data.deferred import blocks, deferred
from onnxcustom.data.frames import column_names, columns_of, is_missing, to_array
from onnxcustom.messages import brief


def as_numbers(data: Any, name: str) -> Any:
    """Read real numbers as an array, a `Deferred` one or a CSR matrix. No array is copied."""
    if isinstance(data, np.ndarray) and data.dtype.kind in "fiub" and data.size:
        if np.ma.is_masked(data):
            raise ValueError(f"{name} has masked values. Fill them in, or drop their rows.")
        return np.asarray(data)
    if (later := deferred(data, name)) is not None:
        return later
    if column_names(data):
        data = _of_frame(data, name)
    elif not sparse.issparse(data):
        given, data = data, to_array(data)
        if data.ndim == 0:
            raise ValueError(
                f"{name} must be an array with a row for each sample, not {brief(repr(given), 80)}."
            )
        if data.dtype.kind in "OT":
            data = _of_objects(data.astype(object, copy=False), name)
    if data.dtype.kind == "c":  # scikit-learn's message would list the data
        raise ValueError(f"Complex data not supported: {name} must hold real numbers.")
    return check_array(
        data,
        accept_sparse="csr",
        ensure_2d=False,
        allow_nd=True,
        ensure_all_finite=False,
        ensure_min_features=0,
        input_name=name,
    )


def _of_frame(frame: Any, name: str) -> Any:
    """Turn a frame into a matrix: a view if it is one array inside, and sparse if it is."""
    if hasattr(frame, "iloc"):
        dtypes = set(frame.dtypes)
        if all(isinstance(dtype, np.dtype) and dtype.kind in "fiu" for dtype in dtypes):
            return np.asarray(frame)
        if all(getattr(dtype, "fill_value", None) == 0 for dtype in dtypes):
            return frame.sparse.to_coo()
    columns = []
    for column, values in columns_of(frame):
        where = f"the column {column!r} of {name}"
        if values.dtype.kind in "mM":
            raise ValueError(f"{where} holds dates or durations. Turn them into numbers first.")
        if values.dtype.kind not in "fiubc":
            values = _of_objects(values.astype(object, copy=False), where)
        columns.append(values)
    return np.column_stack(columns)


def _of_objects(values: np.ndarray, name: str) -> np.ndarray:
    """Convert Python's objects to floats, with NaN where one is missing."""
    try:
        return values.astype(float)
    except (TypeError, ValueError):
        pass  # the slow way finds the culprit, and knows more kinds of missing values
    numbers = np.empty(values.size)
    for i, value in enumerate(values.flat):
        try:
            numbers[i] = np.nan if is_missing(value) else float(value)
        except (TypeError, ValueError) as error:
            is_nested = isinstance(value, list | tuple | np.ndarray)
            advice = "Stack its rows into one array, as with np.stack"
            if not is_nested:
                advice = "Encode words as numbers first, as with OneHotEncoder, or leave it out"
            # scikit-learn wants a TypeError for an object that is no number.
            raise (ValueError if is_nested else type(error))(
                f"{name} must hold numbers, but has {brief(repr(value), 60)} in row "
                f"{i * len(values) // values.size} ({brief(str(error), 100)}). {advice}."
            ) from None
    return numbers.reshape(values.shape)


def check_cast(
    array: Any,
    dtype: np.dtype[Any],
    name: str,
    *,
    allow_nan: bool = False,
    columns: Sequence[Any] | None = None,
) -> bool:
    """Raise if casting to `dtype` would lose meaning. Return whether there is a NaN.

    With the names of a matrix's `columns`, the error says which of them is at fault.
    """
    if isinstance(array, Deferred):
        check = partial(check_cast, dtype=dtype, name=name, allow_nan=allow_nan, columns=columns)
        return sum(map(check, blocks(array))) > 0
    try:
        return _check_cast(array, dtype, name, allow_nan)
    except ValueError as error:
        whole = error
    for i, column in enumerate(columns or ()):
        try:
            _check_cast(array[:, i], dtype, name, allow_nan)
        except ValueError as error:
            raise ValueError(f"in the column {column!r}: {error}") from None
    raise whole


def _check_cast(array: Any, dtype: np.dtype[Any], name: str, allow_nan: bool) -> bool:
    dtype = np.dtype(np.float32) if dtype.name == "bfloat16" else dtype  # their range is the same
    values = array.data if sparse.issparse(array) else array
    if values.size == 0 or values.dtype == bool:
        return False
    low, high = values.min(), values.max()
    has_nan = bool(low != low)
    if has_nan and not (allow_nan and dtype.kind == "f"):
        raise ValueError(
            f"Input {name} contains NaN. Impute the missing values, or drop their rows."
        )
    if has_nan:
        low, high = np.fmin.reduce(values, None, initial=0), np.fmax.reduce(values, None, initial=0)
    smallest, largest = _range(dtype)
    if not smallest <= low.item() <= high.item() <= largest:
        if np.isinf(low) or np.isinf(high):
            raise ValueError(f"Input {name} contains infinity. Clip it, or drop those rows.")
        raise ValueError(
            f"Input {name} has values from {low:.6g} to {high:.6g}, too large for the model's "
            f"{dtype}: the cast would overflow. Scale them first."
        )
    if (
        dtype.kind != "f"
        and values.dtype.kind == "f"
        and any((b % 1).any() for b in blocks(values))
    ):
        raise ValueError(f"Input {name} has fractions, but the model takes {dtype} there.")
    return has_nan


def _range(dtype: np.dtype[Any]) -> tuple[float, float]:
    if dtype.kind == "f":
        return float(np.finfo(dtype).min), float(np.finfo(dtype).max)
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def check_length(array: Any, count: int, name: str) -> None:
    if array.shape[0] != count:
        raise ValueError(
            f"Found inputs with inconsistent numbers of samples: {name} has {array.shape[0]} rows, "
            f"but X has {count}."
        )


def read_sample_weight(sample_weight: Any, count: int) -> np.ndarray | None:
    if sample_weight is None:
        return None
    if np.isscalar(sample_weight):
        sample_weight = np.full(count, sample_weight)
    weights = np.asarray(as_numbers(sample_weight, "sample_weight"))
    if weights.ndim != 1:
        raise ValueError(f"sample_weight must have one number for each row, not {weights.shape}.")
    check_length(weights, count, "sample_weight")
    check_cast(weights, np.dtype(np.float32), "sample_weight")
    if weights.min() < 0:
        raise ValueError("Negative values in sample_weight: a row cannot count less than nothing.")
    if 0 < (largest := float(weights.max())) < 1e-25 or largest > 1e25:  # float32 would lose them
        raise ValueError(f"sample_weight is at most {largest:.3g}. Divide it by its largest value.")
    return np.asarray(weights, float)


def require_target(owner: str, y: Any) -> None:
    if y is None:
        raise ValueError(f"{owner} requires y to be passed, but the target y is None.")
