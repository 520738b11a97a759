"""How a model reads positions: how long a sequence may be, and whether its end is singled out."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from onnxcustom.analysis.rows.indexing import is_move
from onnxcustom.graph.builder import Node, Value, nodes_of
from onnxcustom.graph.types import Symbol


def longest_rows(outputs: Iterable[Value], length: Symbol) -> int | None:
    """The most that a length can be before a table is too short for it; None if none is seen."""
    limits = []
    for node in nodes_of(outputs):
        if node.kind not in ("Gather", "Slice") or not (table := node.input.type.shape):
            continue
        if node.kind == "Slice":
            cuts = zip(table, node.output.type.shape or ())
            limits += [n for n, cut in cuts if isinstance(cut, Symbol) and cut.is_cap_of(length)]
        elif isinstance(count := table[node["axis"]], int):
            first = _first_position(node.inputs[1], length)
            limits += [] if first is None else [count - first]
    return min((limit for limit in limits if isinstance(limit, int)), default=None)


def reads_last(outputs: Iterable[Value], length: Symbol) -> bool:
    """Tell whether features are picked by counting from the end of a length, as ``x[:, -1]``."""
    return any(
        (shape := node.input.type.shape) and len(shape) > 2 and shape[axis] == length
        for node in nodes_of(outputs)
        if node.kind in ("Gather", "Slice") and node.input.type.is_float
        for axis in _axes_from_the_end(node)
    )


def _axes_from_the_end(node: Node) -> list[int]:
    first = node.inputs[1]
    if node.kind == "Gather":
        if first.const is None:  # such as x.shape[1] - 1
            is_one = first.type.shape in ((), (1,))
            return [node["axis"]] * (is_one and _is_of_shapes(first))
        return [node["axis"]] * bool(np.any(first.const < 0))
    axes = node.optional(3)
    if first.const is None or (axes is not None and axes.const is None):
        return []
    numbers = np.arange(first.const.size) if axes is None else np.asarray(axes.const)
    return [int(axis) for axis in numbers[first.const < 0]]


def _is_of_shapes(x: Value) -> bool:
    if x.const is not None or x.node is None:
        return x.const is not None
    return x.node.kind == "Shape" or all(_is_of_shapes(y) for y in x.node.inputs if y is not None)


def _first_position(indices: Value, length: Symbol) -> int | None:
    """Where indices start, if they count along the length. RoBERTa's start at 2."""
    offset = 0
    while (node := indices.node) is not None:
        if node.kind in ("CumSum", "Range"):
            counts = length in (indices.type.shape or ())
            return offset + (node.kind == "CumSum") if counts else None
        if node.kind == "Add":
            offset += int(sum(x.number or 0 for x in node.inputs))
        elif not is_move(node) and node.kind not in ("Max", "Mul", "Sub"):
            return None
        indices = next((x for x in node.inputs if x.const is None), node.input)
    return None
