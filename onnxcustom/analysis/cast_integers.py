"""Weights that are stored as integers, and made real by a Cast and plain arithmetic."""

from __future__ import annotations

import numpy as np

from onnxcustom.analysis.uses import Uses
from onnxcustom.frontend.copies import numbers_of
from onnxcustom.graph.builder import Node, Value
from onnxcustom.graph.traits import ADDITIONS, CARRIERS, MATRIX_PRODUCTS, VIEWS

_REARRANGING = VIEWS | {"Cast", "Gather", "Tile"}


def is_scaling(node: Node) -> bool:
    """Tell whether a node multiplies or divides cast integers, or their product with the data."""
    return _scaled_codes(node) is not None


def is_scale_or_zero(stored: Value, uses: Uses) -> bool:
    """Tell whether a float tensor only says which real numbers some stored integers stand for."""
    pending, is_read = [stored], False
    while pending:
        for node in uses.readers.get(value := pending.pop(), ()):
            if node.kind in _REARRANGING and node.input is value:
                pending.append(node.output)
            elif (codes := _codes_met(node, uses)) is None or numbers_of(stored).size >= codes.size:
                return False
            else:
                is_read = True
    return is_read


def _codes_met(node: Node, uses: Uses) -> np.ndarray | None:
    """Find the integers to which a node applies a scale, a zero point or an offset."""
    if node.kind not in ADDITIONS:
        return _scaled_codes(node)
    for x in node.inputs:
        # What is added to the data after the scale is a bias, or an embedding of positions.
        is_offset = x.node is not None and x not in uses.data and is_scaling(x.node)
        if (codes := _scaled_codes(x.node) if x.node and is_offset else _codes(x)) is not None:
            return codes
    return None


def _scaled_codes(node: Node) -> np.ndarray | None:
    for x in {"Mul": node.inputs, "Div": node.inputs[:1]}.get(node.kind, ()):
        while carrier := x.made_by(*CARRIERS):
            x = carrier.input
        product = x.made_by(*MATRIX_PRODUCTS, "Conv")
        if (codes := _codes(product.inputs[1] if product else x)) is not None:
            return codes
    return None


def _codes(x: Value) -> np.ndarray | None:
    """Find the stored integers that a value holds, rearranged or shifted but not yet scaled."""
    shifts = 0
    while (node := x.made_by(*_REARRANGING, *ADDITIONS)) and shifts < 2:
        shifts += node.kind in ADDITIONS
        x = node.input
    array = x.const
    if array is None or array.itemsize > 2 or "int" not in array.dtype.name or array.ndim < 2:
        return None
    is_mask = all(np.isin(part, (0, 1)).all() for part in (array.flat[:64], array))
    return None if is_mask else array
