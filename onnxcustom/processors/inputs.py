"""The last step for every kind of X: its parts, checked against the model's inputs, as rows."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from onnxcustom.analysis.inputs import row_axes, rows_first
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.data.arrays import as_numbers, check_cast, check_length
from onnxcustom.data.columns import Column, Ragged
from onnxcustom.data.constants import Constants, fits, read_constant
from onnxcustom.data.frames import column_names, is_by_name, is_missing, to_array
from onnxcustom.data.nested import check_even, shape_of
from onnxcustom.data.rows import Field, Rows, input_key
from onnxcustom.frontend.tracing import declared_inputs
from onnxcustom.graph.types import widened
from onnxcustom.messages import brief, few, hint
from onnxcustom.processors.frame_columns import MISSING, FrameColumns
from onnxcustom.processors.table import RESHAPE, width_of


class Inputs:
    """What a model declares of its inputs.

    An input that is in neither X nor the constants is left out. The network knows if it is needed.
    """

    def __init__(self, bundle: Bundle, owner: str) -> None:
        model = bundle.structure()
        self.types, self._owner = declared_inputs(model), owner
        self._imputes = any(node.op_type in ("Imputer", "IsNaN") for node in model.graph.node)
        self._categories, self._axes = FrameColumns(bundle).categories, row_axes(self.types)
        self._row_types = {k: rows_first(known, self._axes[k]) for k, known in self.types.items()}
        self._with_rows = [name for name, known in self.types.items() if known.shape != ()]
        for name, known in self.types.items():
            if known.dtype is None:
                raise ValueError(f"the input {name!r} is {known}, not a tensor.")
            if widened(known.dtype).kind not in "fiubO" or widened(known.dtype).isbuiltin == 2:
                raise ValueError(f"the input {name!r} is {known}, which X cannot be cast to.")
        if not self.types:
            raise ValueError("the model has no inputs to give X to.")
        if not self._with_rows:
            raise ValueError(
                f"the model's inputs {few(self.types)} are scalars. It needs a tensor with an "
                "axis of rows."
            )

    def rows(
        self, given: Mapping[str, Any], X: Any, constants: Mapping[str, Any] | None
    ) -> tuple[Rows, bool]:
        """Return the rows of the parts that the processors have `given` for X.

        Also tell whether they hold a NaN, which only a model with an imputer is given.
        """
        fixed, is_named = self.constants(constants), is_by_name(X)
        self._check_names(given)
        if twice := [name for name in given if name in fixed]:
            raise ValueError(f"{few(twice)} are in both X and constants. Give each once.")
        parts = {name: given[name] for name in self.types if name in given}
        for name in self._not_rows(parts) if len(self.types) > 1 and is_named else ():
            label = f"X[{name!r}]"
            fixed[name] = read_constant(parts.pop(name), self.types[name], self._axes[name], label)
        if not parts:
            raise lacking(
                [name for name in self._with_rows if name not in fixed] or self._with_rows
            )
        columns: dict[str, Any] = {}
        fields, has_nan = {}, False
        for name, part in parts.items():
            dtype, label = self.types[name].dtype, "X" if part is X else f"X[{name!r}]"
            assert dtype is not None
            column = part
            if not isinstance(part, Column):
                column = self._array(name, part, label, is_named=is_named)
                has_nan |= dtype != np.dtype(object) and check_cast(
                    column, dtype, label, allow_nan=self._imputes, columns=column_names(part)
                )
            if columns:
                _check_rows(column, next(iter(columns.values())).shape[0], label)
            is_ragged = isinstance(column, Ragged)
            shape = column.row_shape() if is_ragged else self._row_shape(column.shape, name, label)
            columns[input_key(name)] = column
            fields[input_key(name)] = Field(widened(dtype).str, shape)
        return Rows(columns, fields, constants=Constants(fixed)), has_nan

    def constants(self, constants: Mapping[str, Any] | None) -> dict[str, np.ndarray]:
        """Check and cast the ``constants`` parameter."""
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

    def _not_rows(self, parts: Mapping[str, Any]) -> list[str]:
        """Find the parts with just the shape of an input that has no rows, or a fixed number."""
        whole: dict[str, int] = {}
        counts: list[int] = []
        for name, part in parts.items():
            known, axis = self.types[name], self._axes[name]
            rows = known.shape[axis or 0] if known.shape else None
            if isinstance(part, Column):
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
        """Convert a part. In a dict it has the model's own axes; otherwise its rows come first."""
        check_even(part, label)
        if self.types[name].dtype == object:
            array = _as_text(part, label, name in self._categories)
        else:
            array = as_numbers(part, label)
        if (axis := self._axes[name]) and is_named:
            if array.ndim != len(self.types[name].shape or ()):
                raise self._misshapen(array.shape, name, label)
            return np.moveaxis(np.asarray(array), axis, 0)
        return array

    def _row_shape(self, shape: tuple[int, ...], name: str, label: str) -> tuple[int, ...]:
        row, known = shape[1:], self._row_types[name]
        if known.shape is None:
            return row
        wanted: Any = known.shape[1:]
        if fits(row, known.with_shape(wanted)):
            return row
        is_flat = len(row) == 1 or (not row and label != "X")
        if is_flat and math.prod(row) == width_of(known):
            return tuple(wanted)
        if len(row) == len(wanted) == 1:
            raise ValueError(
                f"{label} has {row[0]} features, but {self._owner} is expecting {wanted[0]} "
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
            advice = RESHAPE
        return ValueError(f"{label} has the shape {shape}, but the model takes {known}. {advice}")


def lacking(names: Iterable[str]) -> ValueError:
    """Make the error for inputs that are needed, and were not given."""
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
