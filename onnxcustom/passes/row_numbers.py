"""Lifting lookups whose indices have the numbers of the exported rows written in them.

Such is ``x[arange(len(x)), ...]`` at a fixed size, by which transformers builds attention masks.
"""

from __future__ import annotations

import numpy as np

from onnxcustom.analysis.rows import Along
from onnxcustom.graph import Node, Value, constant, op
from onnxcustom.graph.tensors import Size, arange, reshape, vector


def renumbered(node: Node, along: Along, rows: int, batch: Size) -> Value | None:
    """For a batch, the indices of a Gather or a GatherND in which each row picks from itself."""
    indices = node.inputs[1]
    if indices.const is None or indices.dtype != np.int64 or indices.shape[:1] != (rows,):
        return None
    if along.outer != 1 or not isinstance(step := along.inner, int):
        return None
    ones = [1] * (indices.rank - 1)
    exported, numbers = np.arange(rows).reshape(-1, *ones), reshape(arange(batch), -1, *ones)
    if node.kind == "Gather":
        offsets = indices.const - step * exported
        is_own = node["axis"] % node.input.rank == along.axis and (offsets == offsets[0]).all()
        return numbers * step + offsets[:1] if is_own else None
    if node["batch_dims"] or step != 1 or indices.rank < 2:
        return None
    parts = np.split(indices.const, indices.const.shape[-1], -1)
    if along.axis >= len(parts) or (parts.pop(along.axis) != exported).any():
        return None
    if any((part != part[0]).any() for part in parts):
        return None
    coordinates = [constant(part[:1]) for part in parts]
    coordinates.insert(along.axis, numbers)
    shape = vector(batch, *indices.const.shape[1:-1], 1)
    return op.Concat(*(op.Expand(x, shape) for x in coordinates), axis=-1)
