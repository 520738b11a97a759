"""From the X that a user passes to a column for each of the model's inputs."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import sparse

from onnxcustom.data.arrays import as_numbers, check_cast, check_length
from onnxcustom.data.columns import MISSING, Columns
from onnxcustom.data.frames import column_names, is_missing, to_array
from onnxcustom.data.rows import Field, Rows, input_key
from onnxcustom.frontend.source import Source
from onnxcustom.frontend.tracing import declared_inputs
from onnxcustom.graph.types import Type, widened
from onnxcustom.messages import brief, few, hint

_RESHAPE = (
    "Reshape your data with X.reshape(-1, 1) if it has a single feature, "
    "or with X.reshape(1, -1) if it is a single sample."
)


def is_by_name(X: Any) -> bool:
    """Whether X is a dict of arrays. Some sparse matrices are dicts too."""
    return isinstance(X, Mapping) and not sparse.issparse(X)


def matrix_features(X: Any) -> tuple[int, np.dtype[Any]]:
    """The width and the float type of a new model that is to take X."""
    if is_by_name(X):
        if set(X) != {"X"}:
            raise ValueError(f"MLP has one input, 'X', but got {few(X)}. Pass a matrix.")
        X = X["X"]
    array = as_numbers(X, "X")
    if array.ndim != 2:
        advice = _RESHAPE if array.ndim < 2 else "Flatten each row."
        raise ValueError(f"Expected a 2D array for MLP, got the shape {array.shape}. {advice}")
    if array.shape[1] == 0:
        raise ValueError(
            f"Found array with 0 feature(s) (shape={array.shape}) while a minimum of 1 is required."
        )
    return array.shape[1], np.dtype(np.float32 if widened(array.dtype) == np.float32 else float)


class Inputs:
    """What a model declares of its inputs, and the reading of X to suit them."""

    def __init__(self, source: Source, owner: str) -> None:
        model = source.structure()
        self.types, self.owner = declared_inputs(model), owner
        self.imputes = any(node.op_type in ("Imputer", "IsNaN") for node in model.graph.node)
        self._columns = Columns(model)
        self._widths = {name: _width(known) for name, known in self.types.items()}
        for name, known in self.types.items():
            if known.dtype is None or known.shape == ():
                raise ValueError(
                    f"the input {name!r} is {known}, not a tensor with an axis of rows."
                )
            if widened(known.dtype).kind not in "fiubO" or widened(known.dtype).isbuiltin == 2:
                raise ValueError(f"the input {name!r} is {known}, which X cannot be cast to.")
        if not self.types:
            raise ValueError("the model has no inputs to give X to.")

    def read(self, X: Any) -> tuple[Rows, bool]:
        """The rows, and whether they hold a NaN, which only a model with an imputer is given."""
        parts = self._parts(X)
        columns: dict[str, Any] = {}
        fields, has_nan = {}, False
        for name, known in self.types.items():
            assert known.dtype is not None
            label = "X" if parts[name] is X else f"X[{name!r}]"
            if known.dtype == object:
                array = _as_text(parts[name], label, name in self._columns.categories)
            else:
                array = as_numbers(parts[name], label)
                has_nan |= check_cast(
                    array,
                    known.dtype,
                    label,
                    allow_nan=self.imputes,
                    columns=column_names(parts[name]),
                )
            if columns:
                check_length(array, next(iter(columns.values())).shape[0], label)
            columns[input_key(name)] = array
            shape = self._row_shape(array.shape, known, label)
            fields[input_key(name)] = Field(widened(known.dtype).str, shape)
        return Rows(columns, fields), has_nan

    def picks_by_name(self, X: Any) -> bool:
        """Whether X is a frame with a column for each input. Its other columns play no part."""
        return len(self._columns.named(X, self._widths)) == len(self._widths)

    def _parts(self, X: Any) -> Mapping[str, Any]:
        if is_by_name(X):
            for name in X:
                if name not in self.types:
                    raise ValueError(f"the model has no input {name!r}. {hint(name, self.types)}")
            if missing := [name for name in self.types if name not in X]:
                raise ValueError(f"X lacks the model's input(s) {few(missing)}.")
            return X
        if column_names(X) is not None:
            return self._columns.deal(X, self._widths)
        return self._by_position(X) if len(self.types) > 1 else dict.fromkeys(self.types, X)

    def _by_position(self, X: Any) -> dict[str, Any]:
        if not hasattr(X, "__dask_graph__"):
            X = X.tocsr() if sparse.issparse(X) else np.asarray(X)
        widths = list(self._widths.values())
        if not all(widths) or X.shape[1:] != (sum(widths),):
            raise ValueError(
                f"the model has the inputs {brief(str(self.types))}, which an array of shape "
                f"{X.shape} does not fill. Pass a dict of arrays by input name, or a DataFrame."
            )
        edges = np.cumsum([0, *widths])
        return {name: X[:, edges[i] : edges[i + 1]] for i, name in enumerate(self.types)}

    def _row_shape(self, shape: tuple[int, ...], known: Type, label: str) -> tuple[int, ...]:
        row = shape[1:]
        if known.shape is None:
            return row
        wanted: Any = known.shape[1:]
        if len(row) == len(wanted) and all(
            not isinstance(d, int) or d == n for d, n in zip(wanted, row)
        ):
            return row
        is_flat = len(row) == 1 or (not row and label != "X")
        if is_flat and math.prod(row) == _width(known):
            return tuple(wanted)
        if len(row) == len(wanted) == 1:
            raise ValueError(
                f"{label} has {row[0]} features, but {self.owner} is expecting {wanted[0]} "
                "features as input."
            )
        advice = _RESHAPE if not row and len(wanted) == 1 else "The first axis is the rows."
        raise ValueError(f"{label} has the shape {shape}, but the model takes {known}. {advice}")


def _width(known: Type) -> int:
    """How many columns an input takes; 0 if that is not fixed."""
    dims: Any = (None,) if known.shape is None else known.shape[1:]
    return math.prod(dims) if all(isinstance(d, int) for d in dims) else 0


def _as_text(data: Any, name: str, may_be_missing: bool) -> np.ndarray:
    array = to_array(data, object)
    if array.size == 0:
        raise ValueError(f"{name} has no rows.")
    odd = [i for i, value in enumerate(array.flat) if not isinstance(value, str)]
    for i in odd:
        if not (may_be_missing and is_missing(array.flat[i])):
            raise ValueError(
                f"the model takes strings in {name}, which holds {brief(repr(array.flat[i]), 60)} "
                f"in row {i * len(array) // array.size}. Fill it in."
            )
    if odd:
        array = array.copy()
        array.flat[odd] = MISSING
    return array
