"""The padding rows of embedding tables. ONNX does not keep PyTorch's ``padding_idx``."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping

import numpy as np

from onnxcustom.bundle.bundle import Bundle
from onnxcustom.frontend.copies import numbers_of
from onnxcustom.graph.builder import Node, Value, nodes_of, with_bodies
from onnxcustom.graph.traits import CARRIERS, CONVERSIONS


def table_of(node: Node, tables: Container[Value]) -> tuple[Value, int] | None:
    """Find the table whose rows a node looks up, and the axis on which it stores them."""
    if node.kind != "Gather" or len(node.input.type.shape or ()) != 2:
        return None
    x, axis = node.input, node["axis"] % 2
    while x not in tables:  # an Add is that of an adapter
        if (carrier := x.made_by(*CARRIERS, *CONVERSIONS, "Add", "Clip")) is None:
            return None
        if carrier.kind == "Transpose":
            axis ^= carrier["perm"] != (0, 1)
        elif carrier.input.type.shape != x.type.shape:
            return None
        x = carrier.input
    return x, axis


def find_padding(
    stored: Mapping[str, Value], outputs: Iterable[Value], bundle: Bundle
) -> dict[str, int]:
    """Find the padding row of each float table that has one, by the numbers in it."""
    names = {value: name for name, value in stored.items() if value.type.is_float}
    axes: dict[Value, set[int]] = {}
    for node in with_bodies(nodes_of(outputs)):
        if (found := table_of(node, names)) is not None and node.inputs[1].const is None:
            axes.setdefault(found[0], set()).add(found[1])
    ids = map(bundle.config.get, ("padding_id", "genai_padding_id"))
    stated = next((number for number in ids if number is not None), None)
    rows = {
        names[table]: _padding_row(np.moveaxis(numbers_of(table), axis, 0), stated)
        for table, (axis, *others) in axes.items()
        if not others
    }
    return {name: row for name, row in rows.items() if row is not None}


def _padding_row(table: np.ndarray, stated: int | None) -> int | None:
    """Pick the row that stands for no token. Other rows of zeros have only not been trained yet."""
    is_zero = ~np.asarray(table.any(1))
    zeros = np.flatnonzero(is_zero).tolist()
    if 2 * len(zeros) >= len(is_zero):
        return None
    if stated in zeros:
        return stated
    last = np.flatnonzero(~is_zero)[-1]
    inner = [row for row in zeros if row < last]  # those at the end were added for new tokens
    return inner[0] if len(inner) == 1 or inner[:1] == [0] else None
