"""The user's model, applied to a batch of any number of rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from onnxcustom.analysis.outputs import float_tensors
from onnxcustom.compiler.opsets import check_opset
from onnxcustom.data.rows import BATCH, Field, Rows, input_key
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.frontend.adapters import with_adapters
from onnxcustom.frontend.source import Source
from onnxcustom.frontend.tracing import Graph, declared_inputs, trace
from onnxcustom.graph import Node, Value, op
from onnxcustom.graph.builder import apply
from onnxcustom.graph.schemas import earliest
from onnxcustom.graph.tensors import assume, reshape, size, vector
from onnxcustom.graph.types import Shape, Symbol, quotient, widened
from onnxcustom.passes.lifting import for_any_batch
from onnxcustom.passes.precision import widen
from onnxcustom.step.probing import Sample, culprit


class Network:
    """A model traced for some fields, in float32 or wider.

    What the model declares of its outputs is not believed. Where inference cannot tell a shape,
    the model is run on a few of the `sample` rows.
    """

    def __init__(self, source: Source, fields: Mapping[str, Field], sample: Rows) -> None:
        structure = source.structure()
        check_opset(structure)
        declared = declared_inputs(structure)
        self.producer = structure.producer_name
        self.source = replace(
            source,
            arrays={k: a.astype(widened(a.dtype), copy=False) for k, a in source.arrays.items()},
        )
        self.fields = {input_key(name): fields[input_key(name)] for name in declared}
        self.data = {key: field.placeholder() for key, field in self.fields.items()}
        """The inputs, by the key of their column."""
        self._names = list(declared)
        leading = [known.shape[0] for known in declared.values() if known.shape]
        self._exported_rows = next((n for n in leading if isinstance(n, int)), 0)
        self.sample = Sample(self.data, sample, self._exported_rows or 1)
        self._freed: list[Node] = []
        self._checked: set[str] = set()
        self.graph = self._trace(self.data, free_batch=True)

    def _trace(self, data: Mapping[str, Value], *, free_batch: bool) -> Graph:
        def adjust(node: Node) -> Sequence[Value] | None:
            return widen(node) or (self._free_batch(node) if free_batch else None)

        inputs = dict(zip(self._names, data.values()))
        return with_adapters(trace(self.source, inputs, adjust), self.source)

    def _free_batch(self, node: Node) -> Sequence[Value] | None:
        batch = size(next(iter(self.data.values())), 0)
        if (results := for_any_batch(node, self._exported_rows or 1, batch)) is not None:
            self._freed.append(node)
        return results

    def outputs(self, chosen: str | Sequence[str] | None = None) -> list[str]:
        """The names of the tensors that the user chose, or else of the float outputs."""
        return float_tensors(self.graph, chosen)

    def only_output(self, names: Sequence[str]) -> str:
        if len(names) == 1:
            return names[0]
        raise UnsupportedModelError(
            f"the model has the float outputs {list(names)}. Choose one with output=, or train "
            "several with OnnxLearner."
            if names
            else "the model has no float output. Choose an inner tensor to train on with output=."
        )

    def row_shape(self, value: Value) -> tuple[int, ...]:
        """The shape of one row of a value from `by_row`, on the sample."""
        dims: Any = value.shape[1:]
        is_known = all(isinstance(d, int) for d in dims)
        return tuple(dims if is_known else self.sample.probe(value).shape[1:])

    def fitting(self, target: Value, prediction: Value, shape: Shape, name: str) -> Value:
        """The target, checked to have this shape, whose varying sizes are the prediction's.

        Those are compared as the graph runs. Otherwise a size of 1 would be broadcast.
        """
        fixed = [(m, n) for m, n in zip(shape, target.shape) if isinstance(m, int)]
        if len(shape) != target.rank or any(m != n for m, n in fixed):
            is_known = all(isinstance(n, int) for n in target.shape[1:])
            given = f"the shape {target.shape}" if is_known else "another shape"
            raise ValueError(f"y has {given}, but {name!r} needs one of shape {shape}.")
        if target.shape == shape:
            return target
        found = op.Shape(target)
        wanted = vector(
            *(d if isinstance(d, int) else size(prediction, i) for i, d in enumerate(shape))
        )
        valid = op.Where(op.Equal(found, wanted), found, -2)
        message = f"y does not have the shape of {name}"
        return apply(
            earliest("Reshape"), [target, valid], {}, [target.type.with_shape(shape)], message
        )[0]

    def tensor(self, name: str) -> Value:
        """One of the model's tensors, checked not to depend on the size that it was exported at."""
        value = self.graph.tensors[name]
        is_suspect = (self._exported_rows or self._freed) and value.type.shape != ()
        if is_suspect and name not in self._checked:
            self.sample.check_any_batch(
                value, lambda data: self._trace(data, free_batch=False).tensors[name], self._freed
            )
            self._checked.add(name)
        return value

    def by_row(self, value: Value, name: str) -> Value:
        """A value that has been computed for `name`, with the rows as its first axis."""
        shape = value.type.shape
        varies = any(isinstance(d, str) for field in self.fields.values() for d in field.shape)
        if (
            shape
            and shape[0] == BATCH
            and (varies or not any(isinstance(d, Symbol) for d in shape[1:]))
        ):
            return value
        if shape and varies and isinstance(length := quotient(shape[0], BATCH), Symbol):
            rest = (size(value, axis) for axis in range(1, len(shape)))
            unfolded = reshape(value, size(next(iter(self.data.values())), 0), -1, *rest)
            return assume(unfolded, (BATCH, length, *shape[1:]))
        few, more = (self.sample.probe(value, rows).shape for rows in (2, 3))
        folded = bool(few) and few[0] % 2 == 0 and 2 * more[0] == 3 * few[0]
        if not folded or few[1:] != more[1:]:
            raise UnsupportedModelError(
                f"{name!r} does not have one result for each row: its shape is {few} for 2 rows "
                f"and {more} for 3{culprit(value, self._freed)}. Export the model with a dynamic "
                "first axis, or choose another tensor with output=."
            )
        dims = (few[0] // 2, *few[1:]) if few[0] != 2 else few[1:]
        if few[0] != 2 and few[1:] == (1,):  # skl2onnx stacks several targets into one column
            dims = dims[:1]
        if varies and few[0] == 2:
            known = shape[1:] if shape else [Symbol.fresh() for _ in dims]
            return assume(value, (BATCH, *known[:-1], *dims[-1:]))
        return assume(op.Reshape(value, [-1, *dims]), (BATCH, *dims))
