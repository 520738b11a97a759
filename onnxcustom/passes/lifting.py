"""Guesses at where an exporter wrote down the number of rows that it saw.

The caller checks the result against the model as it was exported.
"""

from __future__ import annotations

from collections.abc import Sequence

from onnxcustom.data.rows import BATCH
from onnxcustom.graph import Node, Value, op
from onnxcustom.graph.builder import apply
from onnxcustom.graph.tensors import Size, reshape, vector
from onnxcustom.graph.types import product, quotient


def for_any_batch(node: Node, rows: int, batch: Size) -> Sequence[Value] | None:
    """The outputs of a node that is fixed to `rows` rows, for `batch` rows instead."""
    if not any(map(_has_rows, node.inputs)):
        return None
    if node.op_type == "Reshape":
        return _reshaped(node, rows, batch)
    if node.op_type in ("LSTM", "GRU", "RNN"):  # the first states
        axis, positions = 1 - node["layout"], [5, 6]
    elif node.op_type == "Concat" and node["axis"] != 0:  # a class token
        axis, positions = 0, list(range(len(node.operands)))
        if not any(BATCH in (x.type.shape or ())[:1] for x in node.inputs):
            return None
    elif node.op_type == "ScatterElements" and node["axis"] != 0:  # a blank to fill
        axis, positions = 0, [0]
    else:
        return None
    operands = [
        _repeated(x, axis, rows, batch) if i in positions and x is not None else x
        for i, x in enumerate(node.operands)
    ]
    if all(new is old for new, old in zip(operands, node.operands)):
        return None
    return apply(node.operator, operands, node.attributes, len(node.outputs), node.name)


def _has_rows(x: Value) -> bool:
    return bool(x.type.shape) and quotient(product(x.shape), BATCH) is not None


def _reshaped(node: Node, rows: int, batch: Size) -> Sequence[Value] | None:
    x, target = node.inputs
    if target.const is None or not (dims := target.const.tolist()):
        return None
    if dims[0] == rows and (x.shape[0] == BATCH or rows > 1 or -1 in dims):
        dims[0] = batch if -1 in dims else -1
    elif min(dims) > 0:  # the rows are folded into some other axis, though not into the features
        place = next(i for i, d in enumerate(x.shape) if quotient(d, BATCH) is not None)
        dims[dims.index(rows) if rows in dims else min(place, max(len(dims) - 2, 0))] = -1
    else:
        return None
    return [reshape(x, *dims)]


def _repeated(x: Value, axis: int, rows: int, batch: Size) -> Value:
    """A tensor that is the same for each of the exported rows, for each row of the batch."""
    if not x.type.shape or x.shape[axis] != rows or _has_rows(x):
        return x
    first = x if rows == 1 else op.Gather(x, [0], axis=axis)
    return op.Expand(first, vector(*(batch if i == axis else 1 for i in range(x.rank))))
