"""Products with a sparse matrix, restated so that their cost follows its non-zeros.

The pass works on a finished graph, where it finds ``x @ w`` and, in a gradient, ``x.T @ g``.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from onnxcustom.data.sparse import Packing
from onnxcustom.graph import Function, op
from onnxcustom.graph.builder import Node, Value, placeholder, values_of
from onnxcustom.graph.rewriting import rewrite
from onnxcustom.graph.tensors import assume, cast, size, swap_axes, vector
from onnxcustom.graph.traits import MATRIX_PRODUCTS


@dataclass(frozen=True)
class SparseMatrix:
    """The non-zeros of a matrix's short rows, and its long rows in full."""

    rows: Value
    columns: Value
    values: Value
    long_numbers: Value
    long_rows: Value
    blank: Value
    """A zero for each row, which tells how many there are."""

    @classmethod
    def like(cls, x: Value, short: str, long: str) -> SparseMatrix:
        """Inputs to stand for `x`, with these symbols for the non-zeros and for the long rows."""
        return cls(
            rows=placeholder(np.int64, [short]),
            columns=placeholder(np.int64, [short]),
            values=placeholder(x.dtype, [short]),
            long_numbers=placeholder(np.int64, [long]),
            long_rows=placeholder(x.dtype, [long, x.shape[1]]),
            blank=placeholder(x.dtype, x.shape[:1]),
        )

    def times(self, w: Value, axis: int) -> Value:
        """The product over the columns, which lie along this `axis` of `w`. The rows replace it."""
        long = op.Gemm(self.long_rows, w, transB=axis)
        shape = vector(size(self.blank, 0), size(w, 1 - axis))
        zeros = op.ConstantOfShape(shape, value=np.zeros(1, w.dtype))
        base = _add_slices(zeros, self.long_numbers, long, 0)
        picked = self._scaled(w, self.columns, axis)
        return _add_slices(swap_axes(base) if axis else base, self.rows, picked, axis)

    def transposed_times(self, g: Value, axis: int) -> Value:
        """The product over the rows, which lie along this `axis` of `g`. The columns replace it."""
        long_rows, long = self.long_rows, op.Gather(g, self.long_numbers, axis=axis)
        # A row of zeros: older runtimes leave the result of an empty sum unwritten.
        long_rows, long = op.Pad(long_rows, [0, 0, 1, 0]), op.Pad(long, [0, 0, 1 - axis, axis])
        base = op.Gemm(long, long_rows) if axis else op.Gemm(long_rows, long, transA=1)
        return _add_slices(base, self.columns, self._scaled(g, self.rows, axis), axis)

    def _scaled(self, table: Value, picks: Value, axis: int) -> Value:
        return op.Gather(table, picks, axis=axis) * op.Unsqueeze(self.values, [1 - axis])


def _add_slices(base: Value, places: Value, slices: Value, axis: int) -> Value:
    """ScatterND would need fewer indices, but it loses updates when it runs on two threads."""
    indices = op.Expand(op.Unsqueeze(places, [1 - axis]), op.Shape(slices))
    return op.ScatterElements(base, indices, slices, axis=axis, reduction="add")


def with_sparse_products(
    outputs: Iterable[Value], x: Value, matrix: SparseMatrix
) -> tuple[list[Value], int] | None:
    """The outputs computed from `matrix` in place of `x`, and the width of the widest product.

    None if `x` is needed for anything but products.
    """
    matrices, widths = {x: matrix}, []

    def restate(node: Node) -> Value | None:
        if matrices.keys().isdisjoint(node.inputs):
            return None
        first = matrices.get(node.input)
        if first and node.kind == "Shape":
            dims = [size(first.blank, 0), size(x, 1)]
            return vector(*dims[node["start"] : node["end"]])
        if first and node.kind in ("Identity", "Cast"):
            if (dtype := node.output.dtype) in (np.float32, np.float64):
                values, long_rows = cast(first.values, dtype), cast(first.long_rows, dtype)
                matrices[node.output] = replace(first, values=values, long_rows=long_rows)
        elif node.kind in MATRIX_PRODUCTS and (found := _product(node, matrices)):
            widths.append(found[1])
            return assume(found[0], node.output.type.shape)
        return None

    results = rewrite(outputs, restate)
    return (results, max(widths)) if widths and x not in values_of(results) else None


def _product(node: Node, matrices: dict[Value, SparseMatrix]) -> tuple[Value, int] | None:
    """A Gemm or MatMul of which one factor is sparse, and the other factor's width."""
    a, b = node.inputs[:2]
    on_left = a in matrices
    other = b if on_left else a
    if on_left == (b in matrices) or len(other.type.shape or ()) not in (1, 2):
        return None
    flip_a, flip_b = (node["transA"], node["transB"]) if node.kind == "Gemm" else (0, 0)
    axis = flip_b if on_left else 1 - flip_a  # the one of the other factor that is summed over
    dense = other if other.rank == 2 else op.Unsqueeze(other, [1 - axis])
    if not isinstance(width := dense.shape[1 - axis], int):
        return None
    matrix, over_rows = (matrices[a], flip_a) if on_left else (matrices[b], not flip_b)
    y = matrix.transposed_times(dense, axis) if over_rows else matrix.times(dense, axis)
    if other.rank == 1:
        return op.Squeeze(y, [1 - axis]), width
    if on_left == bool(axis):
        y = swap_axes(y)
    if node.kind == "Gemm":
        y = y if node["alpha"] == 1 else y * node["alpha"]
        if (bias := node.optional(2)) is not None:
            y = y + (bias if node["beta"] == 1 else bias * node["beta"])
    return y, width


def with_sparse_inputs(
    function: Function, keys: Iterable[str]
) -> tuple[Function, dict[str, Packing]]:
    """The function with these columns given by their non-zeros where it can, and their packings."""
    packings = {}
    for key in keys:
        x = function.inputs.get(key)
        if x is None or not isinstance(columns := x.shape[1], int):
            continue
        matrix = SparseMatrix.like(x, *Packing(key, columns, 1).symbols)
        if (found := with_sparse_products(function.outputs.values(), x, matrix)) is not None:
            results, width = found
            packings[key] = Packing(key, columns, width)
            inputs = {name: value for name, value in function.inputs.items() if name != key}
            inputs |= packings[key].named(vars(matrix))
            function = Function(inputs, dict(zip(function.outputs, results)))
    return function, packings
