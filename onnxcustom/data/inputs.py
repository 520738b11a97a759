"""From the X that a user passes to a column for each of the model's inputs."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import sparse

from onnxcustom.data.arrays import as_numbers, check_cast, check_length
from onnxcustom.data.rows import Field, Rows, input_key
from onnxcustom.frontend.source import Source
from onnxcustom.frontend.tracing import declared_inputs
from onnxcustom.frontend.validation import reading
from onnxcustom.graph.types import Type, widened
from onnxcustom.messages import hint

COLUMNS = "feature_names_in"
"""The entry in a model's metadata that lists the columns of its one input, as JSON."""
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
            raise ValueError(f"MLP has one input, 'X', but got {list(X)}. Pass a matrix.")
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
        names = next((p.value for p in model.metadata_props if p.key == COLUMNS), None)
        with reading(f"the model's metadata {COLUMNS!r}"):
            self.columns = names and json.loads(names)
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
                array = _as_text(parts[name], label)
            else:
                array = as_numbers(parts[name], label)
                has_nan |= check_cast(array, known.dtype, label, allow_nan=self.imputes)
            if columns:
                check_length(array, next(iter(columns.values())).shape[0], label)
            columns[input_key(name)] = array
            shape = self._row_shape(array.shape, known, label)
            fields[input_key(name)] = Field(widened(known.dtype).str, shape)
        return Rows(columns, fields), has_nan

    def _parts(self, X: Any) -> Mapping[str, Any]:
        if is_by_name(X):
            for name in X:
                if name not in self.types:
                    raise ValueError(f"the model has no input {name!r}. {hint(name, self.types)}")
            if missing := [name for name in self.types if name not in X]:
                raise ValueError(f"X lacks the model's input(s) {missing}.")
            return X
        if len(self.types) > 1:
            return self._by_column(X) if hasattr(X, "columns") else self._by_position(X)
        if self.columns and hasattr(X, "columns") and list(X.columns) != self.columns:
            raise ValueError(f"the model takes the columns {self.columns}, not {list(X.columns)}.")
        return dict.fromkeys(self.types, X)

    def _by_column(self, frame: Any) -> dict[str, Any]:
        """Each input takes the column of its name. One input may take all the other columns."""
        # skl2onnx makes identifiers of the names.
        names = {re.sub(r"\W+", "_", str(column)): column for column in frame.columns}
        names |= {f"_{name}": column for name, column in names.items() if name[:1].isdigit()}
        names |= {column: column for column in frame.columns}
        chosen = {name: [names[name]] for name in self.types if name in names}
        others = [column for column in frame.columns if [column] not in chosen.values()]
        missing = [name for name in self.types if name not in chosen]
        if len(missing) == 1 and len(others) == _width(self.types[missing[0]]) != 1:
            chosen[missing.pop()] = others
        if missing:
            raise ValueError(
                f"X has no column for the model's input(s) {missing}. Name the columns after the "
                f"inputs, or pass a dict of arrays. {hint(missing[0], map(str, others))}"
            )
        return {name: frame[columns] for name, columns in chosen.items()}

    def _by_position(self, X: Any) -> dict[str, Any]:
        if not hasattr(X, "__dask_graph__"):
            X = X.tocsr() if sparse.issparse(X) else np.asarray(X)
        widths = [_width(known) for known in self.types.values()]
        if not all(widths) or X.shape[1:] != (sum(widths),):
            raise ValueError(
                f"the model has the inputs {self.types}, which an array of shape {X.shape} does "
                "not fill. Pass a dict of arrays by input name, or a DataFrame."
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


def _as_text(data: Any, name: str) -> np.ndarray:
    array = np.asarray(data, object)
    if array.size == 0:
        raise ValueError(f"{name} has no rows.")
    if (odd := next((e for e in array.flat if not isinstance(e, str)), "")) != "":
        raise ValueError(f"the model takes strings in {name}, which holds {odd!r}. Fill it in.")
    return array
