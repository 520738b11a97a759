"""Lookups that give a table's padding row no gradient, as ``torch.nn.Embedding`` does."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from onnxcustom.analysis.padding import table_of
from onnxcustom.graph import Function, Node, Value, op
from onnxcustom.graph.custom_gradient import with_gradient
from onnxcustom.graph.rewriting import rewrite
from onnxcustom.graph.tensors import assume, mask


def with_idle_padding(forward: Function, rows: Mapping[Value, int]) -> Function:
    """Stop the gradient wherever one of these rows is looked up.

    The table's gradient stays a plain scatter, so that the step can still skip its idle rows. A
    tied output layer does move the row, as in PyTorch.
    """

    def masked(node: Node) -> Value | None:
        if (found := table_of(node, rows)) is None or not node.output.type.is_float:
            return None
        (table, axis), y = found, node.output
        place = -1 if node["axis"] % 2 == 0 else 0
        backward = partial(_masked, rows[table], table.shape[axis], place)
        return with_gradient(y, backward, y, node.inputs[1])

    return forward.rewritten(lambda outputs: rewrite(outputs, masked)) if rows else forward


def _masked(row: int, length: Any, place: int, g: Value, y: Value, ids: Value) -> list[Value]:
    is_token = op.Not(op.Or(op.Equal(ids, row), op.Equal(ids, row - length)))
    return [assume(g * op.Unsqueeze(mask(is_token, g), [place]), y.shape)]
