"""A value for each of a model's inputs: from a column, from a constant, or by default."""

from __future__ import annotations

from collections.abc import Mapping

from onnxcustom.analysis.inputs import is_unnamed, row_axes, rows_first
from onnxcustom.data.constants import Constants
from onnxcustom.data.rows import BATCH, Field, input_key
from onnxcustom.frontend.defaults import default, has_default
from onnxcustom.graph import Value, constant, op, placeholder
from onnxcustom.graph.tensors import Size, size, transpose, vector
from onnxcustom.graph.types import Dim, Symbol, Type, widened


class Arguments:
    """The inputs of one trace of a model, for a batch of `rows` rows."""

    def __init__(
        self,
        types: Mapping[str, Type],
        fields: Mapping[str, Field],
        constants: Constants,
        rows: Dim = BATCH,
        padding_position: int | None = None,
    ) -> None:
        self._padding_position = padding_position
        self._types, self._axes, self._rows = types, row_axes(types), rows
        self.columns = {
            name: placeholder(field.dtype, [rows, *field.shape])
            for name in types
            if (field := fields.get(input_key(name))) is not None
        }
        """The inputs that the data has, with the rows first."""
        self.batch = size(next(iter(self.columns.values())), 0)
        self.absent: dict[str, Value] = {}
        """Stand-ins for the inputs that nothing gives. No result may read them."""
        given = {name: self._in_place(name, x) for name, x in self.columns.items()}
        self._sizes: dict[Dim, Size] = {
            dim: self.batch if axis == (self._axes[name] or 0) else size(x, axis)
            for name, x in given.items()
            for axis, dim in enumerate(types[name].shape or ())
            if isinstance(dim, Symbol)
        }
        given |= {name: self._spread(name, constant(array)) for name, array in constants.items()}
        self.inputs = {
            name: given[name] if name in given else self._left_out(name, given) for name in types
        }

    @property
    def exported_rows(self) -> int | None:
        """The number of rows that the model declares, if it is fixed."""
        shapes = ((self._types[name].shape, self._axes[name] or 0) for name in self.columns)
        counts = (shape[axis] for shape, axis in shapes if shape)
        return next((count for count in counts if isinstance(count, int) and count > 0), None)

    @property
    def with_rows(self) -> dict[str, Value]:
        """The columns, and the stand-ins that would be columns."""
        return self.columns | {k: x for k, x in self.absent.items() if self._axes[k] is not None}

    def _in_place(self, name: str, column: Value) -> Value:
        """Move a column's rows to the axis where the model takes them."""
        if not (axis := self._axes[name]):
            return column
        return transpose(column, [*range(1, axis + 1), 0, *range(axis + 1, column.rank)])

    def _spread(self, name: str, x: Value) -> Value:
        """Repeat a constant for each row, and along the other axes that it shares with X."""
        repeats: list[Size] = []
        for axis, (dim, count) in enumerate(zip(self._types[name].shape or (), x.shape)):
            is_rows = axis == self._axes[name] and (isinstance(dim, int) or is_unnamed(dim))
            repeats.append(1 if count != 1 else self.batch if is_rows else self._sizes.get(dim, 1))
        return x if all(n == 1 for n in repeats) else op.Expand(x, vector(*repeats))

    def _left_out(self, name: str, given: Mapping[str, Value]) -> Value:
        known, axis = self._types[name], self._axes[name]
        if has_default(name, known):
            value = default(name, self._types, axis or 0, given, self.batch, self._padding_position)
            if value is not None:
                return value
        assert known.dtype is not None
        shape = rows_first(known, axis).shape
        if shape and axis is not None:
            shape = (self._rows, *shape[1:])
        self.absent[name] = placeholder(widened(known.dtype), shape)
        return self._in_place(name, self.absent[name])
