"""From the X that a user passes to a column for each of the model's inputs."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Mapping
from typing import Any

import numpy as np
from scipy import sparse

from onnxcustom.analysis.inputs import row_axes, rows_first
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.data.arrays import as_numbers, check_cast, check_length
from onnxcustom.data.columns import Ragged
from onnxcustom.data.constants import Constants, fits, read_constant
from onnxcustom.data.frames import column_names, is_by_name, is_missing, to_array
from onnxcustom.data.nested import check_even, shape_of
from onnxcustom.data.rows import WORDS, Field, Rows, input_key, target_key
from onnxcustom.frontend.defaults import has_default
from onnxcustom.frontend.pictures import resizing_of
from onnxcustom.frontend.tracing import declared_inputs
from onnxcustom.graph.types import Type, widened
from onnxcustom.messages import brief, few, hint
from onnxcustom.processors.frame_columns import MISSING, FrameColumns
from onnxcustom.processors.images import read_pictures
from onnxcustom.processors.text.reader import TextReader, Tokens

_RESHAPE = (
    "Reshape your data with X.reshape(-1, 1) if it has a single feature, "
    "or with X.reshape(1, -1) if it is a single sample."
)


def matrix_features(X: Any) -> tuple[int, np.dtype[Any]]:
    """The width and the float type of a new model that is to take X."""
    array = as_matrix(X)
    return array.shape[1], np.dtype(np.float32 if widened(array.dtype) == np.float32 else float)


def as_matrix(X: Any) -> Any:
    """X as the numbers that such a model takes."""
    if is_by_name(X):
        if set(X) != {"X"}:
            raise ValueError(f"MLP has one input, 'X', but got {few(X)}. Pass a matrix.")
        X = X["X"]
    check_even(X, "X")
    array = as_numbers(X, "X")
    if array.ndim != 2:
        advice = _RESHAPE if array.ndim < 2 else "Flatten each row."
        raise ValueError(f"Expected a 2D array for MLP, got the shape {array.shape}. {advice}")
    if array.shape[1] == 0:
        raise ValueError(
            f"Found array with 0 feature(s) (shape={array.shape}) while a minimum of 1 is required."
        )
    return array


class Inputs:
    """What a model declares of its inputs, and the reading of X to suit them.

    An input that is in neither X nor the constants is left out. The network knows if it is needed.
    """

    def __init__(self, bundle: Bundle, owner: str) -> None:
        model = bundle.structure()
        self.types, self.owner = declared_inputs(model), owner
        self._bundle, self._readers = bundle, dict[str, TextReader]()
        self.imputes = any(node.op_type in ("Imputer", "IsNaN") for node in model.graph.node)
        self.resizing = resizing_of(bundle)
        """Not None if an input takes raw pictures."""
        self._columns, self._axes = FrameColumns(bundle), row_axes(self.types)
        self._row_types = {k: rows_first(known, self._axes[k]) for k, known in self.types.items()}
        self._optional = {name for name, known in self.types.items() if has_default(name, known)}
        self._widths = {k: _width(t) for k, t in self._row_types.items() if t.shape != ()}
        for name, known in self.types.items():
            if known.dtype is None:
                raise ValueError(f"the input {name!r} is {known}, not a tensor.")
            if widened(known.dtype).kind not in "fiubO" or widened(known.dtype).isbuiltin == 2:
                raise ValueError(f"the input {name!r} is {known}, which X cannot be cast to.")
        if not self.types:
            raise ValueError("the model has no inputs to give X to.")
        if not self._widths:
            raise ValueError(
                f"the model's inputs {few(self.types)} are scalars. It needs a tensor with an "
                "axis of rows."
            )

    def text(self, max_length: int | None) -> TextReader:
        """What makes `Tokens` of text. It is kept, since loading a tokenizer takes a while."""
        if (key := repr(max_length)) not in self._readers:
            self._readers[key] = TextReader(self._bundle, max_length)
        return self._readers[key]

    def read(self, X: Any, constants: Mapping[str, Any] | None = None) -> tuple[Rows, bool]:
        """The rows, and whether they hold a NaN, which only a model with an imputer is given."""
        fixed = self.constants(constants)
        parts = self._parts(X, fixed)
        for name in self._not_rows(parts) if len(self.types) > 1 and is_by_name(X) else ():
            label = f"X[{name!r}]"
            fixed[name] = read_constant(parts.pop(name), self.types[name], self._axes[name], label)
        if not parts:
            raise lacking([k for k in self._widths if k not in fixed] or self._widths)
        columns: dict[str, Any] = {}
        fields, has_nan = {}, False
        for name, part in parts.items():
            known, label = self._row_types[name], "X" if part is X else f"X[{name!r}]"
            assert known.dtype is not None
            is_ragged = isinstance(part, Ragged)
            if is_ragged:
                array = part
            elif self.resizing is not None and name == self.resizing.input:
                array = read_pictures(part, self.resizing, known, label)
            else:
                array = self._array(name, part, label, is_named=is_by_name(X))
                has_nan |= known.dtype != object and check_cast(
                    array, known.dtype, label, allow_nan=self.imputes, columns=column_names(part)
                )
            if columns:
                _check_rows(array, next(iter(columns.values())).shape[0], label)
            columns[input_key(name)] = array
            shape = array.row_shape() if is_ragged else self._row_shape(array.shape, name, label)
            fields[input_key(name)] = Field(widened(known.dtype).str, shape)
        if isinstance(X, Tokens) and X.words is not None:
            columns[WORDS] = X.words
        rows = Rows(columns, fields, constants=Constants(fixed))
        if isinstance(X, Tokens) and X.target is not None:
            rows |= {target_key(): X.target}
        return rows, has_nan

    def picks_by_name(self, X: Any, constants: Container[str] | None = None) -> bool:
        """Whether X is a frame with a column for each input. Its other columns play no part."""
        widths = self._wanted(X, constants or ())
        return len(self._columns.named(X, widths)) == len(widths)

    def required_ranks(self, fixed: Container[str]) -> dict[str, int | None]:
        """The declared rank of each input that X has to fill."""
        types = {k: self._row_types[k] for k in self._widths if k not in self._optional}
        return {
            name: None if known.shape is None else len(known.shape)
            for name, known in types.items()
            if name not in fixed
        }

    def constants(self, constants: Mapping[str, Any] | None) -> dict[str, np.ndarray]:
        """The ``constants`` parameter, checked and cast."""
        if constants is None:
            return {}
        if not isinstance(constants, Mapping):
            given = brief(repr(constants), 60)
            raise ValueError(f"constants must be a dict of values by input name, not {given}.")
        self._check_names(constants, "constants: ")
        return {
            name: read_constant(value, self.types[name], self._axes[name], f"constants[{name!r}]")
            for name, value in constants.items()
        }

    def _check_names(self, names: Iterable[str], prefix: str = "") -> None:
        for name in names:
            if name not in self.types:
                raise ValueError(
                    f"{prefix}the model has no input {name!r}. {hint(name, self.types)}"
                )

    def _parts(self, X: Any, fixed: Mapping[str, Any]) -> dict[str, Any]:
        """What X holds for each input, in the model's order."""
        if is_by_name(X):
            self._check_names(X)
            if twice := [name for name in X if name in fixed]:
                raise ValueError(f"{few(twice)} are in both X and constants. Give each once.")
            return {name: X[name] for name in self.types if name in X}
        widths = self._wanted(X, fixed)
        if not widths:
            raise ValueError("constants has a value for every input, which leaves none for X.")
        if column_names(X) is not None:
            dealt = self._columns.deal(X, widths)
            return {name: dealt[name] for name in widths}
        return self._by_position(X, widths) if len(widths) > 1 else dict.fromkeys(widths, X)

    def _wanted(self, X: Any, fixed: Container[str]) -> dict[str, int]:
        """The widths of the inputs that an array or a frame has to fill."""
        widths = {name: width for name, width in self._widths.items() if name not in fixed}
        if not self._optional:
            return widths
        if all(widths.values()) and shape_of(X)[1:] == (sum(widths.values()),):
            return widths
        absent = self._optional.difference(column_names(X) or ())
        return {name: width for name, width in widths.items() if name not in absent} or widths

    def _not_rows(self, parts: Mapping[str, Any]) -> list[str]:
        """The parts that have just the shape of an input whose number of rows is fixed, or none."""
        whole: dict[str, int] = {}
        counts: list[int] = []
        for name, part in parts.items():
            known, axis = self.types[name], self._axes[name]
            rows = known.shape[axis or 0] if known.shape else None
            if isinstance(part, Ragged):
                counts.append(len(part))
            elif known.shape == () or np.isscalar(part):
                whole[name] = 0
            elif isinstance(rows, int) and fits(shape_of(part), known):
                whole[name] = rows if axis is not None or rows == 1 else 0
            else:
                counts += shape_of(part)[axis or 0 :][:1]
        counts += [rows for name, rows in whole.items() if rows and self._axes[name] is not None]
        return [name for name, rows in whole.items() if [rows] != counts[:1]]

    def _array(self, name: str, part: Any, label: str, *, is_named: bool) -> Any:
        """A part as a column. In a dict it has the model's own axes; otherwise rows come first."""
        check_even(part, label)
        if self.types[name].dtype == object:
            array = _as_text(part, label, name in self._columns.categories)
        else:
            array = as_numbers(part, label)
        if (axis := self._axes[name]) and is_named:
            if array.ndim != len(self.types[name].shape or ()):
                raise self._misshapen(array.shape, name, label)
            return np.moveaxis(np.asarray(array), axis, 0)
        return array

    def _by_position(self, X: Any, widths: Mapping[str, int]) -> dict[str, Any]:
        if not hasattr(X, "__dask_graph__"):
            check_even(X, "X")
            X = X.tocsr() if sparse.issparse(X) else np.asarray(X)
        if not all(widths.values()) or X.shape[1:] != (sum(widths.values()),):
            types = {name: self.types[name] for name in widths}
            raise ValueError(
                f"the model has the inputs {brief(str(types))}, which an array of shape "
                f"{X.shape} does not fill. Pass a dict of arrays by input name, or a DataFrame."
            )
        edges = np.cumsum([0, *widths.values()])
        return {name: X[:, edges[i] : edges[i + 1]] for i, name in enumerate(widths)}

    def _row_shape(self, shape: tuple[int, ...], name: str, label: str) -> tuple[int, ...]:
        row, known = shape[1:], self._row_types[name]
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
        if (axis := self._axes[name]) and label != "X":
            shape = (*row[:axis], shape[0], *row[axis:])
        raise self._misshapen(shape, name, label)

    def _misshapen(self, shape: tuple[int, ...], name: str, label: str) -> ValueError:
        axis = self._axes[name] if label != "X" else 0
        known = self.types[name] if axis else self._row_types[name]
        advice = f"Axis {axis} is the rows." if axis else "The first axis is the rows."
        if len(shape) == 1 and len(known.shape or ()) == 2:
            advice = _RESHAPE
        return ValueError(f"{label} has the shape {shape}, but the model takes {known}. {advice}")


def lacking(names: Iterable[str]) -> ValueError:
    """The error for inputs that are needed, and were not given."""
    return ValueError(
        f"X lacks the model's input(s) {few(names)}. Pass X as a dict by input name; one that is "
        "the same in every batch can go in constants=."
    )


def _check_rows(array: Any, count: int, label: str) -> None:
    try:
        check_length(array, count, label)
    except ValueError as error:
        raise ValueError(
            f"{error} If it is the same in every batch, pass it in constants=."
        ) from None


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
