"""The user's model, applied to a batch of any number of rows."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.graph import Node, Value, op
from onnxcustom.graph.adapters import with_adapters
from onnxcustom.graph.builder import apply, nodes_of
from onnxcustom.graph.modes import for_inference
from onnxcustom.graph.outputs import float_tensors
from onnxcustom.graph.precision import widen, widened
from onnxcustom.graph.schemas import earliest
from onnxcustom.graph.source import Source
from onnxcustom.graph.tensors import assume, reshape, size, vector
from onnxcustom.graph.tracing import Graph, declared_inputs, trace
from onnxcustom.graph.types import Shape, Symbol, quotient
from onnxcustom.runtime import Device
from onnxcustom.training.compiling import compile_graph
from onnxcustom.training.freeing import for_any_batch
from onnxcustom.training.rows import BATCH, Field, Rows, input_key


class Network:
    """A model traced for some fields, in float32 or wider.

    What the model declares of its outputs is not believed. Where inference cannot tell a shape,
    the model is run on a few of the `sample` rows.
    """

    def __init__(self, source: Source, fields: Mapping[str, Field], sample: Rows) -> None:
        structure = source.structure()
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
        self._sample = replace(
            sample, fields={key: sample.fields[key] for key in self.fields}
        ).take(np.arange(2 * max(self._exported_rows, 2) + 1) % len(sample))
        self._freed: list[Node] = []
        self._tensors: dict[str, Value] = {}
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
        return tuple(dims if all(isinstance(d, int) for d in dims) else self.probe(value).shape[1:])

    def _check_fit(self, prediction: Shape, target: Shape, name: str) -> None:
        """Raise unless a target has the shape of what it is compared with."""
        fixed = [(m, n) for m, n in zip(prediction, target) if isinstance(m, int)]
        if len(prediction) != len(target) or any(m != n for m, n in fixed):
            given = (
                f"the shape {target}"
                if all(isinstance(n, int) for n in target[1:])
                else "another shape"
            )
            raise ValueError(f"y has {given}, but {name!r} needs one of shape {prediction}.")

    def fitting(self, target: Value, prediction: Value, shape: Shape, name: str) -> Value:
        """The target, checked to have this shape, whose varying sizes are the prediction's.

        Those are compared as the graph runs. Otherwise a size of 1 would be broadcast.
        """
        self._check_fit(shape, target.shape, name)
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
        if name not in self._tensors:
            if self._exported_rows or self._freed:
                self._check_any_batch(name)
            self._tensors[name] = self.graph.tensors[name]
        return self._tensors[name]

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
        few, more = (self.probe(value, slice(rows)).shape for rows in (2, 3))
        folded = bool(few) and few[0] % 2 == 0 and 2 * more[0] == 3 * few[0]
        if not folded or few[1:] != more[1:]:
            raise UnsupportedModelError(
                f"{name!r} does not have one result for each row: its shape is {few} for 2 rows "
                f"and {more} for 3{self._culprit(value)}. Export the model with a dynamic first "
                "axis, or choose another tensor with output=."
            )
        dims = (few[0] // 2, *few[1:]) if few[0] != 2 else few[1:]
        if few[0] != 2 and few[1:] == (1,):  # skl2onnx stacks several targets into one column
            dims = dims[:1]
        if varies and few[0] == 2:
            known = shape[1:] if shape else [Symbol.fresh() for _ in dims]
            return assume(value, (BATCH, *known[:-1], *dims[-1:]))
        return assume(op.Reshape(value, [-1, *dims]), (BATCH, *dims))

    def probe(self, value: Value, rows: slice = slice(None)) -> np.ndarray:
        """A value on the sample rows, in inference mode."""
        return self._run(self.data, value, [rows])[0]

    def _run(self, data: Mapping[str, Value], value: Value, parts: list[slice]) -> list[np.ndarray]:
        session = compile_graph(data, {"result": for_inference([value])[0]}, Device())
        feeds = ({key: array[part] for key, array in self._sample.items()} for part in parts)
        return [session.run(feed)["result"] for feed in feeds]

    def _check_any_batch(self, name: str) -> None:
        rows, value = self._exported_rows or 1, self.graph.tensors[name]
        if value.type.shape == ():
            return
        fixed = {
            key: Value(v.type.with_shape([rows, *v.shape[1:]])) for key, v in self.data.items()
        }
        original = self._trace(fixed, free_batch=False).tensors[name]
        parts = self._run(fixed, original, [slice(rows), slice(rows, 2 * rows)])
        expected = np.concatenate([part.ravel() for part in parts])
        try:
            found = self.probe(value, slice(2 * rows)).ravel()
            close = 1e-3 * np.abs(expected).max(initial=1e-3)
            if found.shape == expected.shape and np.allclose(found, expected, 0, close, True):
                return
            problem = f"it gives other results for {2 * rows}{self._culprit(value)}"
        except ValueError as error:
            failed = re.search(r"running (\w+) node\. Name:'(.*?)_\d+'", str(error))
            cause = "{} (node {!r}) fails".format(*failed.groups()) if failed else error
            problem = f"with {2 * rows}, {cause}"
        raise UnsupportedModelError(
            f"the model was exported for batches of {rows} row(s), and {problem}. "
            "Export it with a dynamic first axis."
        )

    def _culprit(self, value: Value) -> str:
        """Where the rows get lost, as the end of a sentence."""

        def has_rows(tensor: Value) -> bool:
            shape = tensor.type.shape
            return shape is not None and BATCH in shape

        for node in nodes_of([value]):
            if (
                node.output.type.is_float
                and not has_rows(node.output)
                and any(map(has_rows, node.inputs))
            ):
                return f", because of {node}"
        return f", perhaps because of {self._freed[0]}" if self._freed else ""
