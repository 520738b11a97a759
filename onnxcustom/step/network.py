"""The user's model, applied to a batch of any number of rows."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnxcustom.analysis.outputs import float_tensors, only_output
from onnxcustom.analysis.rows import Along
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.compiler.opsets import check_opset
from onnxcustom.compiler.pipeline import Target
from onnxcustom.compiler.shared_trunk import find_shared_trunk
from onnxcustom.compiler.trunk import Trunk
from onnxcustom.data.rows import BATCH, Field, Rows, input_key
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.graph import Function, Value, Values, op
from onnxcustom.graph.builder import apply, constant, uncollected, values_of
from onnxcustom.graph.rewriting import substitute
from onnxcustom.graph.schemas import earliest
from onnxcustom.graph.tensors import Size, assume, cast, size, sizes, transpose, vector
from onnxcustom.graph.types import Dim, Shape, Symbol, widened
from onnxcustom.passes.lifting import squeezed
from onnxcustom.processors.inputs import lacking
from onnxcustom.step.batching import Batching
from onnxcustom.step.lengths import blaming_long_rows
from onnxcustom.step.probing import Sample


class Network:
    """A model traced for some fields, in float32 or wider.

    A task picks values from `graph`, and has `by_row` compute them for a batch of `data`. What the
    model declares of its outputs is not believed. Where inference cannot tell the size of a row,
    the model is run on a few of the `sample` rows.
    """

    def __init__(self, bundle: Bundle, fields: Mapping[str, Field], sample: Rows) -> None:
        structure = bundle.structure()
        check_opset(structure)
        self.constants = sample.constants
        self.bundle = replace(
            bundle,
            arrays={k: a.astype(widened(a.dtype), copy=False) for k, a in bundle.arrays.items()},
        )
        with blaming_long_rows(bundle, sample), uncollected():
            self._batching = Batching.of(self.bundle, fields, self.constants)
        self.graph, self._batch = self._batching.graph, self._batching.arguments.batch
        self.data = {input_key(name): x for name, x in self._batching.arguments.columns.items()}
        """The inputs, by the key of their column."""
        self.copies = self._batching.copies
        """How many equal slices, one for each exported row, some stored tensors consist of."""
        self.fields = {key: fields[key] for key in self.data}
        self.sample = Sample(self.data, sample)
        self._varies = any(isinstance(d, str) for f in self.fields.values() for d in f.shape)
        self._by_row: dict[Value, Value] = {}

    def find_shared_trunk(
        self, function: Function, trained: Values, rows: Rows, target: Target
    ) -> Trunk | None:
        """Find the model's trunk in a function of `data`, if other estimators can share it."""
        return find_shared_trunk(function, trained, rows, target, self._batching.analysis)

    def suits(self, fields: Mapping[str, Field], rows: Rows) -> bool:
        """Tell whether it is the network that these would give."""
        inputs = {key: field for key, field in fields.items() if key.startswith(input_key(""))}
        return inputs == self.fields and rows.constants == self.constants

    def outputs(self, chosen: str | Sequence[str] | None = None) -> list[str]:
        """List the names of the tensors that the user chose, or else of the float outputs."""
        return float_tensors(self.graph, chosen)

    only_output = staticmethod(only_output)

    def row_shape(self, value: Value) -> tuple[int, ...]:
        """Return the shape of one row of a value from `by_row`, on the sample."""
        dims: Any = value.shape[1:]
        is_known = all(isinstance(d, int) for d in dims)
        return tuple(dims if is_known else self.sample.probe(value).shape[1:])

    def fitting(self, target: Value, prediction: Value, shape: Shape, name: str) -> Value:
        """Check that the target has this shape, whose varying sizes are the prediction's.

        Those are compared as the graph runs. Otherwise a size of 1 would be broadcast.
        """
        fixed = [(m, n) for m, n in zip(shape, target.shape) if isinstance(m, int)]
        if len(shape) != target.rank or any(m != n for m, n in fixed):
            is_known = all(isinstance(n, int) for n in target.shape[1:])
            given = f"the shape {target.shape}" if is_known else "another shape"
            raise ValueError(f"y has {given}, but {name!r} needs one of shape {shape}.")
        if target.shape == shape:
            return target
        wanted = (d if isinstance(d, int) else size(prediction, i) for i, d in enumerate(shape))
        return _checked(target, vector(*wanted), shape, f"y does not have the shape of {name}")

    @staticmethod
    def all_labelled(target: Value, message: str) -> Value:
        """Return class numbers, on which a run fails with this message if any is negative."""
        place = cast(op.ReduceMin(target, keepdims=0) < 0, np.int64)  # out of range if so
        operands = [constant([0], target.dtype), place]
        return target + apply(earliest("Gather"), operands, {}, 1, message)[0]

    def tensor(self, name: str) -> Value:
        """Return one of the model's tensors."""
        return self.graph.tensors[name]

    def lacks(self, value: Value) -> list[str]:
        """List the inputs that a value of `graph` reads, and that were left out."""
        absent = self._batching.absent
        return [absent[x] for x in values_of([value]) if x in absent] if absent else []

    def row_axis(self, value: Value) -> int | None:
        """Find the axis along which a value of `graph` holds the rows, if the graph shows one."""
        along = self._batching.layout(value)
        return None if along is None else along.axis

    def is_for_whole_batch(self, value: Value) -> bool:
        """Tell whether a value of `graph` has one size for any number of rows, as a loss has."""
        return self._batching.is_for_whole_batch(value)

    def for_whole_batch(self, value: Value) -> Value:
        """Compute such a value for a batch; or, if the model runs in groups, for each group."""
        if missing := self.lacks(value):
            raise lacking(missing)
        grouping = self._batching.grouping
        return grouping.stacked(value) if grouping and grouping.varies(value) else value

    def originals(self, values: Iterable[Value]) -> list[Value]:
        """Map values from `by_row` back to `graph`, for an analysis of the model itself."""
        if (grouping := self._batching.grouping) is None:
            return list(values)
        twins = {twin: value for value, twin in self._batching.twins.items()}
        return substitute(values, twins | grouping.originals())

    def group_size(self, values: Iterable[Value]) -> int | None:
        """Count how many rows have to be run together for these results. None stands for all."""
        if self._batching.analysis.meeting(values) is None:
            return 1
        grouping = self._batching.grouping
        return None if grouping is None else grouping.rows

    def by_row(self, value: Value, name: str) -> Value:
        """Compute a value of `graph`, which serves `name`, for the batch with its rows first."""
        if value not in self._by_row:
            if missing := self.lacks(value):
                raise lacking(missing)
            batched = self._batching.for_batch(value)
            batched = self._from_groups(value, name) if batched is None else batched
            self._by_row[value] = self._arranged(batched, name)
        return self._by_row[value]

    def _from_groups(self, value: Value, name: str) -> Value:
        grouping = self._batching.grouping
        assert grouping is not None
        along = self._batching.layout(value)
        if along is None and not (value.type.shape and isinstance(value.shape[0], int)):
            found = self.sample.probe(grouping.stacked(value), 1).shape[1:]
            if found[:1] == (grouping.rows,) and not self._follows_length(value):
                dims = value.type.shape or [Symbol.fresh() for _ in found]
                value = self._with_rows(value, grouping.rows, (grouping.rows, *dims[1:]), name)
                along = Along()
        if along is not None:
            return grouping.joined(_rows_first(value, along, grouping.rows, grouping.rows))
        if grouping.rows > 1:
            raise UnsupportedModelError(
                f"{name!r} does not have one result for each row: it is {value.type} for "
                f"{grouping.rows} rows. Choose another tensor with output=."
            )
        return grouping.joined(op.Unsqueeze(value, [0]))

    def _follows_length(self, value: Value) -> bool:
        """Tell whether the first axis of a value is a length that the rows vary in."""
        lengths = {dim for x in self.data.values() for dim in x.shape[1:]}
        return bool(value.type.shape) and value.shape[0] in lengths

    def _arranged(self, value: Value, name: str) -> Value:
        """Give a value of the batch its rows first, and the sizes that the fields fix."""
        if (node := value.made_by("Squeeze")) and (kept := squeezed(node)) is not None:
            value = kept
        analysis = self._batching.analysis
        along, is_ranked = analysis.layout(value), value.type.shape is not None
        if along is None:
            value = self._with_rows_checked(value, name)
        else:
            if not is_ranked:
                value = assume(value, tuple(Symbol.fresh() for _ in self.sample.probe(value).shape))
            value = _rows_first(value, along, self._batch, BATCH)
        if all(isinstance(d, int) for d in value.shape[1:]):
            return value
        is_proved = analysis.meeting([value]) is None
        if self._varies and is_proved and is_ranked:
            return value
        row = self.row_shape(value) if is_proved else self._steady_row(value, name)
        if not self._varies:
            return assume(op.Reshape(value, [0, *row]), (BATCH, *row))
        # Only the last size, that of the classes or the features, is relied on.
        return value if along and is_ranked else assume(value, (*value.shape[:-1], row[-1]))

    def _steady_row(self, value: Value, name: str) -> tuple[int, ...]:
        """Measure the shape of a row. Raise if it changes with the number of rows."""
        few, more = (self.sample.probe(value, count).shape for count in (2, 3))
        if (few[:1], more[:1], few[1:]) != ((2,), (3,), more[1:]):
            cause = self._batching.analysis.meeting([value])
            raise UnsupportedModelError(
                f"{name!r} does not have one result for each row: its shape is {few} for 2 rows "
                f"and {more} for 3{f', because of {cause}' if cause else ''}. Choose another "
                "tensor with output=."
            )
        return few[1:]

    def _with_rows_checked(self, value: Value, name: str) -> Value:
        """Have each run check the size of a value whose graph does not show where the rows are."""
        row = self._steady_row(value, name)
        if not self._varies:  # by the number of elements, as a lone row may lose its axis
            return assume(op.Reshape(value, vector(self._batch, *row)), (BATCH, *row))
        dims = value.shape[1:] if value.type.shape else [Symbol.fresh() for _ in row]
        return self._with_rows(value, self._batch, (BATCH, *dims), name)

    def _with_rows(self, value: Value, count: Size, shape: Shape, name: str) -> Value:
        wanted = vector(count, op.Shape(value, start=1))
        return _checked(value, wanted, shape, f"{name} does not have one result for each row")


def _rows_first(x: Value, along: Along, count: Size, rows: Dim) -> Value:
    """Unfold the rows of `x`, `count` in number, from their axis, and move them to the front."""
    axis, dims = along.axis, x.shape
    outer, inner = ([] if fold == 1 else [fold] for fold in (along.outer, along.inner))
    shape = (*dims[:axis], *outer, rows, *inner, *dims[axis + 1 :])
    if outer or inner:
        folds = [[n if isinstance(n, int) else -1 for n in side] for side in (outer, inner)]
        if folds == [[-1], [-1]]:
            raise UnsupportedModelError(f"the rows are folded between two varying sizes in {x}.")
        if axis == 0 and dims[1:] == (1,) and [-1] not in folds:
            shape = shape[:-1]  # skl2onnx stacks several targets into one column
        if [-1] not in folds:
            count = -1  # which spares reading it from the data
        rest = sizes(x)[axis + 1 :] if len(shape) > axis + 1 + len(outer + inner) else []
        x = op.Reshape(x, vector(*sizes(x)[:axis], *folds[0], count, *folds[1], *rest))
    place = axis + len(outer)
    return transpose(assume(x, shape), [place, *range(place), *range(place + 1, len(shape))])


def _checked(x: Value, wanted: Value, shape: Shape, message: str) -> Value:
    """Type `x` with `shape`. A run fails with this message unless its sizes are the `wanted`."""
    found = op.Shape(x)
    valid = op.Where(op.Equal(found, wanted), found, -2)
    return apply(earliest("Reshape"), [x, valid], {}, [x.type.with_shape(shape)], message)[0]
