"""Letting a model that was exported for a fixed number of rows take any number.

The proof has two halves. Each rewrite here changes nothing for a batch of the exported size. And
the caller uses a value only if the analysis shows that its rows stay apart. Then any row gets the
result that the model as exported would give it. So a wrong guess below costs speed, never a number.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from onnxcustom.analysis.rows import BATCH, FREE, Along, Meeting, RowAnalysis
from onnxcustom.analysis.rows.facts import counts_rows
from onnxcustom.analysis.rows.shaping import NO_END, around, resized_axes, sliced_axes
from onnxcustom.analysis.rows.signatures import SUMMED
from onnxcustom.analysis.rows.sizes import elements, integers
from onnxcustom.graph import Node, Value, op
from onnxcustom.graph.builder import UnknownShapeError, apply, nodes_of
from onnxcustom.graph.schemas import earliest
from onnxcustom.graph.tensors import Size, reshape, size, sizes, swap_axes, vector
from onnxcustom.graph.types import Dim, Symbol, Type, product, quotient
from onnxcustom.passes.row_numbers import renumbered


class Lifting:
    """Rewrites nodes as they are traced, from `rows` rows to the `batch` of the analysis."""

    def __init__(self, analysis: RowAnalysis, rows: int, batch: Size) -> None:
        self._analysis, self._facts = analysis, analysis.facts
        self._rows, self._batch = rows, batch
        self.copies: dict[Value, int] = {}
        """The constants that hold one tensor again for each exported row, and how many times."""

    def __call__(self, node: Node) -> Sequence[Value] | None:
        """The outputs of a node that has the exported size written in it, for any size."""
        read = [self._analysis[x] for x in node.inputs]
        if any(isinstance(fact, Meeting) for fact in read) or node.bodies:
            return None
        with suppress(UnknownShapeError):
            if node.kind == "Reshape":
                return self._reshaped(node)
            if node.kind.startswith("Random") and self._analysis[node.output] is FREE:
                return self._drawn(node)
            if node.kind == "Squeeze" and self._rows > 1 and (y := squeezed(node)) is not None:
                return [y]
            if isinstance(self._analysis[node.output], Meeting):
                return self._resized(node) or self._lined_up(node)
        return None

    def _exported(self, dim: Dim) -> Dim:
        """A size as it is for the exported number of rows."""
        each = quotient(dim, BATCH) if counts_rows(dim) else None
        return dim if each is None else each * self._rows

    def _drawn(self, node: Node) -> Sequence[Value] | None:
        """Noise of the exported size. Broadcast as it is, all the rows would get the same."""
        y = node.output
        if y.shape[:1] != (self._rows,):
            return None
        like = op.ConstantOfShape(vector(self._batch, *sizes(y)[1:]), value=np.zeros(1, y.dtype))
        operator = earliest(node.kind.removesuffix("Like") + "Like")
        settings = {key: value for key, value in node.attributes.items() if key != "shape"}
        return apply(operator, [like], settings, 1, node.name)

    def _reshaped(self, node: Node) -> Sequence[Value] | None:
        (x, target), along = node.inputs, self._facts[node.input]
        given: Any = elements(target, self._facts)
        if not isinstance(along, Along) or not given or any(map(counts_rows, given)):
            return None
        if node["allowzero"] and 0 in given:
            return None
        own = [self._exported(dim) for dim in self._facts.shape(x)]
        dims = [own[i] if d == 0 else d for i, d in enumerate(given)]
        if -1 in dims:
            rest = product([dim for dim in dims if dim != -1])
            dims[dims.index(-1)] = quotient(product(own), rest) or Symbol.fresh()
        axis = self._axis_for_rows(dims, around(x, along)[0], along.axis)
        if axis is None or given[axis] == -1 or (given[axis] == 0 and axis == along.axis):
            return None
        parts: list[Size] = [
            d if isinstance(d, int) else op.Gather(target, [i]) for i, d in enumerate(given)
        ]
        if -1 not in given:
            parts[axis] = -1
        elif given[axis] != 0:
            parts[axis] = self._scaled(parts[axis])
        return [op.Reshape(x, vector(*parts))]

    def _axis_for_rows(self, dims: Sequence[Dim], before: Dim, source: int) -> int | None:
        """The axis of a shape where rows fall that have `before` elements of axes before them.

        A lone row falls between two axes as well as in one of size 1. Features come last.
        """
        fitting = [
            axis
            for axis, dim in enumerate(dims)
            if (outer := quotient(before, product(dims[:axis]))) is not None
            and quotient(dim, outer * self._rows) is not None
        ]
        last = len(dims) - 1

        def preference(axis: int) -> tuple[Any, ...]:
            is_pure = dims[axis] == self._rows
            return axis != last, is_pure, is_pure and axis == source, -axis if is_pure else axis

        return max(fitting, key=preference, default=None)

    def _scaled(self, count: Size) -> Size:
        """A multiple of the exported number of rows, as that multiple of the batch."""
        if isinstance(count, int):
            return self._batch if count == self._rows else self._batch * (count // self._rows)
        return count / self._rows * self._batch

    def _resized(self, node: Node) -> Sequence[Value] | None:
        """A node with the exported size in a list of sizes, of bounds or of indices."""
        along, facts = self._facts[node.input], self._facts
        if not isinstance(along, Along):
            return None
        if node.kind in ("Gather", "GatherND"):
            indices = renumbered(node, along, self._rows, self._batch)
            return None if indices is None else _with_operands(node, {1: indices})
        x, count = node.input, self._exported(along.size)
        new: Size = size(x, along.axis)
        match node.kind:
            case "Expand":
                position, place, new = 1, along.axis - x.rank, 1
            case "AffineGrid":
                position, place = 1, 0
            case "Resize" if along.axis in resized_axes(node):
                position, place = 3, resized_axes(node).index(along.axis)
            case "Slice" if along.axis in (axes := sliced_axes(node, facts) or ()):
                position, place, new = 2, axes.index(along.axis), NO_END
            case _:
                return None
        listed = node.optional(position)
        found: Any = elements(listed, facts)
        if listed is None or not found or listed.dtype != np.int64 or place < -len(found):
            return None
        is_past = node.kind == "Slice" and isinstance(found[place], int) and isinstance(count, int)
        if not (found[place] >= count if is_past else found[place] == count):
            return None
        parts: list[Size] = [
            d if isinstance(d, int) else op.Gather(listed, [i]) for i, d in enumerate(found)
        ]
        parts[place] = new
        return _with_operands(node, {position: vector(*parts)})

    def _lined_up(self, node: Node) -> Sequence[Value] | None:
        """A node with an operand that has a slice for each exported row, such as a first state."""
        signature = self._analysis.signature(node)
        label, along = (signature and signature.label_of_rows(node, self._facts)) or (None, None)
        if signature is None or label is None or along is None:
            return None
        new = {}
        for position, x, axis in signature.labelled(node, label):
            fact, count = self._facts[x], self._exported(along.size)
            is_spread = x.shape[axis] == 1 and position in signature.broadcasts
            if fact is FREE and x.shape[axis] == count and not is_spread:
                if (repeated := self._repeated(x, axis, along)) is not None:
                    new[position] = repeated
            elif isinstance(fact, Along) and fact.size == BATCH and count == x.shape[axis] == 1:
                new[position] = swap_axes(x, axis, fact.axis)  # for one row, either would have done
        if not new or node.operator.schema is not None:
            return _with_operands(node, new) if new else None
        # Nothing infers the types of the runtime's own operators, which still have the old size.
        types = [y.type for y in node.outputs]
        for i, (known, labels) in enumerate(zip(types, signature.outputs)):
            if known.shape is not None and label in labels:
                dims, axis = known.shape, labels.index(label)
                types[i] = known.with_shape([*dims[:axis], along.size, *dims[axis + 1 :]])
        return _with_operands(node, new, types)

    def _repeated(self, x: Value, axis: int, along: Along) -> Value | None:
        """A tensor that is the same for each exported row, for each row of the batch."""
        if self._rows > 1:
            if not self._is_uniform(x, axis):
                return None
            # If it is trained, its copies then get equal gradients, and stay equal in the export.
            x = op.ReduceMax(x, [axis]) if x.type.is_float else op.Gather(x, [0], axis=axis)
        outer, inner = along.outer, along.inner
        if along == Along(along.axis):
            return op.Expand(x, vector(*(self._batch if i == axis else 1 for i in range(x.rank))))
        if not isinstance(outer, int) or not isinstance(inner, int):
            return None
        before, after = sizes(x)[:axis], sizes(x)[axis + 1 :]
        folds = (outer, 1, inner) if self._rows == 1 else (1, 1, 1)
        spread = vector(outer, self._batch, inner, *[1] * len(after))
        copies = op.Expand(reshape(x, *before, *folds, *after), spread)
        return reshape(copies, *before, self._batch * (outer * inner), *after)

    def _is_uniform(self, x: Value, axis: int) -> bool:
        """Whether all the slices of a free tensor along an axis are the same. Notes `copies`."""
        pending, seen, copies = [(x, axis)], set(), {}
        while pending:
            x, axis = item = pending.pop()
            if item in seen or axis < 0 or x.shape[axis] == 1 or x.made_by("ConstantOfShape"):
                continue
            seen.add(item)
            if x.const is not None:
                if not (x.const == x.const.take([0], axis)).all():
                    return False
                copies[x] = x.const.shape[axis]
            elif (node := x.node) is None:
                return False
            elif node.kind == "Expand":
                pending.append((node.input, axis + node.input.rank - x.rank))
            else:
                signature, index = self._analysis.signature(node), node.outputs.index(x)
                labels = signature.outputs[index] if signature and signature.outputs[index:] else ()
                if signature is None or axis >= len(labels) or labels[axis] is None:
                    return False
                pending += [(y, i) for _, y, i in signature.labelled(node, labels[axis])]
        self.copies |= copies
        return True


def squeezed(node: Node) -> Value | None:
    """A Squeeze that lists no axes, as one that keeps the axis of the rows even for a lone row."""
    shape = node.input.type.shape
    if node.optional(1) is not None or shape is None or BATCH not in shape:
        return None
    if not all(isinstance(dim, int) or dim == BATCH for dim in shape):
        return None
    axes = [axis for axis, dim in enumerate(shape) if dim == 1]
    return op.Squeeze(node.input, axes) if axes else node.input


def _with_operands(
    node: Node, new: dict[int, Value], types: Sequence[Type] = ()
) -> Sequence[Value]:
    operands = [new.get(i, x) for i, x in enumerate(node.operands)]
    return apply(node.operator, operands, node.attributes, types or len(node.outputs), node.name)


def only_batch_size(values: Iterable[Value], analysis: RowAnalysis) -> int | None:
    """The one number of rows that a model can run on, though it declares any number."""
    for node in nodes_of(values):
        fact = analysis[node.output]
        if isinstance(fact, Meeting) and fact.node is node:
            with suppress(UnknownShapeError):
                for count, fixed in _equal_sizes(node, analysis):
                    each = quotient(count, BATCH)
                    if isinstance(each, int) and isinstance(rows := quotient(fixed, each), int):
                        return rows or None
    return None


def _equal_sizes(node: Node, analysis: RowAnalysis) -> Iterable[tuple[Dim, Dim]]:
    """Sizes that depend on the number of rows, each with a size that the node needs it to equal."""
    facts = analysis.facts
    if node.kind == "Reshape" and (dims := integers(node.inputs[1], facts)) and min(dims) > 0:
        yield product(facts.shape(node.input)), product(dims)
    signature = analysis.signature(node)
    label, along = (signature and signature.label_of_rows(node, facts)) or (None, None)
    if signature is None or label is None or along is None or node.op_type.endswith("Elements"):
        return
    for position, x, axis in signature.labelled(node, label):
        if facts[x] is FREE and (position not in signature.broadcasts or label == SUMMED):
            yield along.size, x.shape[axis]
